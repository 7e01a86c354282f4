#!lua flags=no-writes
-- Reads a slice of a session's stream as it is stored. With the first, it gives all the digests.
-- Owner:   a session
-- Replies: {ok, entries, digests} | {changed} | {missing} | {damaged}
local head = require 'lib/head'
local slices = require 'lib/slices'

local session, problem = head.open(keys)
if not session then return { problem } end
if session.archived or session.last ~= args.last then return { 'changed' } end

local entries = {}
for i, entry in ipairs(slices.read_from(session, args.first)) do
  local fields = entry[2]
  entries[i] = { entry[1], fields[2], fields[4], fields[6] }
end
return { 'ok', entries, args.first == 1 and redis.call('HGETALL', keys.digests) or {} }
