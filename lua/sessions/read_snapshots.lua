#!lua flags=no-writes
-- Reads sessions without their events, in order, as far as one reply should go.
-- Owner:   a partition
-- Replies: {ok, app state, list of
--            {ok, epoch, id of the last event, time, ttl, session state, user state}
--            | {missing} | {damaged}}
local head = require 'lib/head'

local snapshots, bytes = {}, 0

local function read_hash(key)
  local fields = redis.call('HGETALL', key)
  for _, text in ipairs(fields) do
    bytes = bytes + #text + 64 -- a short field costs as much as so many bytes
  end
  return fields
end

for _, session_keys in ipairs(args.sessions) do
  local session, problem = head.open(session_keys)
  snapshots[#snapshots + 1] = not session and { problem } or {
    'ok', session.epoch, session.last, session.time, session.ttl,
    read_hash(session_keys.session_state), read_hash(session_keys.user_state),
  }
  if bytes >= call.SLICE_BYTES then break end
end
return { 'ok', redis.call('HGETALL', keys.app_state), snapshots }
