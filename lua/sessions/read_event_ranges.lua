#!lua flags=no-writes
-- Reads the events in some ranges of positions, in order, as far as one reply should go.
-- Owner:   a session
-- Replies: {ok, events} | {replaced} if the session no longer has the event `anchor`
--          | {missing} | {damaged} | {archived, copy}
local head = require 'lib/head'
local slices = require 'lib/slices'

local session, problem = head.open(keys)
if not session then return { problem } end
if session.archived then return { 'archived', session.archived } end
if not slices.has(keys.events, session, args.anchor) then return { 'replaced' } end

local payloads, bytes = {}, 0
for _, range in ipairs(args.ranges) do
  local found = slices.read(keys.events, session, range.first, range.last)[3]
  for _, payload in ipairs(found) do
    payloads[#payloads + 1], bytes = payload, bytes + #payload
  end
  if #found <= range.last - range.first or bytes >= call.SLICE_BYTES then break end
end
return { 'ok', payloads }
