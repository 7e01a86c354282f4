#!lua flags=no-writes
-- Checks that a session is still there, before a write on its behalf to another store.
-- Owner:   the user or the session that the write is to
-- Replies: {ok} | {erased}
local args = require 'args'
local call = require 'lib/call'
local guard = require 'lib/guard'

return call.disagreement() or guard.erased(args.origins) or { 'ok' }
