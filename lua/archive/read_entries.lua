#!lua flags=no-writes
-- Reads a slice of a session's stream as it is stored. With the first, it gives all the digests.
-- Owner:   a session
-- Replies: {ok, entries, digests} | {changed} | {missing} | {damaged}
local head = require 'lib/head'

local SLICE_EVENTS = 500

local session, problem = head.open(keys)
if not session then return { problem } end
if session.archived or session.last ~= args.last then return { 'changed' } end

local step = math.max(1, math.min(SLICE_EVENTS, math.floor(call.SLICE_BYTES / session.largest)))
local entries, bytes = {}, 0
while args.first + #entries <= session.count and #entries < SLICE_EVENTS
  and bytes < call.SLICE_BYTES do
  local found = redis.call('XRANGE', keys.events, args.first + #entries, '+', 'COUNT', step)
  for _, entry in ipairs(found) do
    local fields = entry[2]
    entries[#entries + 1], bytes = { entry[1], fields[2], fields[4], fields[6] }, bytes + #fields[6]
  end
end
return { 'ok', entries, args.first == 1 and redis.call('HGETALL', keys.digests) or {} }
