#!lua flags=no-writes
-- Reads a session's state, and those of the wanted events that the caller has not cached.
-- Keys:      a session's
-- Arguments: most recent events wanted (-1 for all), earliest time wanted or '',
--            position of the first cached event, id of the last cached event or ''
-- Replies:   {ok, epoch, id of the last event, time, ttl, session state, user state, app state,
--             position of the first event wanted, 'valid' | 'invalid' | 'unused', slice}
--            | {missing} | {damaged}
local call = require 'call'
local head = require 'head'
local keys = require 'keys'
local slices = require 'slices'

local recent, since = call.number(), call.number()
local cached_first, cached_last = call.number(), call.text()

local refusal = call.disagreement()
if refusal then return refusal end
local session, problem = head.open(keys)
if not session then return { problem } end

local first = 1
if since then
  first = slices.first_since(keys.events, session, since)
elseif recent >= 0 then
  first = math.max(1, session.count - recent + 1)
end

local cache, slice = 'unused', nil
if cached_last ~= '' then
  local cached_count, cached_write = head.split(cached_last)
  if cached_count >= session.count and cached_last ~= session.last then
    cache = 'invalid'
  elseif cached_first <= first and first <= cached_count + 1 then
    slice = slices.read(keys.events, session, cached_count + 1, session.count)
    cache = (cached_last == session.last or slice[1] == cached_write) and 'valid' or 'invalid'
  end
end
if cache ~= 'valid' then
  slice = slices.read(keys.events, session, first, session.count)
end

return {
  'ok', session.epoch, session.last, session.time, session.ttl,
  redis.call('HGETALL', keys.session_state),
  redis.call('HGETALL', keys.user_state),
  redis.call('HGETALL', keys.app_state),
  first, cache, slice,
}
