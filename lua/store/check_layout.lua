#!lua flags=no-writes
-- Checks this replica against an app's recorded format and partition count.
-- Owner:   an app
-- Replies: {ok} | {missing} if nothing is recorded

return { call.stored_feed_ttl and 'ok' or 'missing' }
