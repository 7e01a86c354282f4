#!lua flags=no-writes
-- Checks that a session is still there, before a write on its behalf to another store.
-- Owner:   the user or the session that the write is to
-- Replies: {ok} | {erased}

return guard.erased(args.origins) or { 'ok' }
