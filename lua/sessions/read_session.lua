#!lua flags=no-writes
-- Reads a session's state, and those of the wanted events that the caller has not cached.
-- The caller asks separately for any before those that it has.
-- Owner:   a session
-- Replies: {ok, epoch, id of the last event, time, ttl, session state, user state, app state,
--           position of the first event wanted, 'valid' | 'invalid' | 'unused', slice,
--           outline or ''} | {missing} | {damaged} | {archived, copy}
local head = require 'lib/head'
local slices = require 'lib/slices'

local session, problem = head.open(keys)
if not session then return { problem } end
if session.archived and args.recent ~= 0 then return { 'archived', session.archived } end

local first, outline = 1, ''
if args.by_outline then
  local stored = redis.call('HMGET', keys.head, 'outline:last', 'outline:start', 'outline')
  if stored[1] and slices.has(keys.events, session, stored[1]) then
    first, outline = tonumber(stored[2]), stored[3]
  end
elseif args.since then
  first = slices.first_since(keys.events, session, args.since)
elseif args.recent then
  first = math.max(1, session.count - args.recent + 1)
end

local cache, slice = 'unused', nil
if args.cached_last ~= '' and not session.archived then
  local cached_count, cached_write = head.split(args.cached_last)
  if cached_count >= session.count and args.cached_last ~= session.last then
    cache = 'invalid'
  elseif first <= cached_count + 1 and args.cached_first <= math.max(first, cached_count) then
    slice = slices.read(keys.events, session, cached_count + 1, session.count)
    cache = (args.cached_last == session.last or slice[1] == cached_write) and 'valid' or 'invalid'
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
  first, cache, slice, outline,
}
