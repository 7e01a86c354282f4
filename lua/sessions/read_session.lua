#!lua flags=no-writes
-- Reads what the caller has not cached of a session's state, and of the wanted events.
-- The caller asks separately for any before those that it has.
-- Owner:   a session
-- Replies: {ok, '', epoch, id of the last event, time, ttl, session state, user state, app state,
--           position of the first event wanted, 'valid' | 'invalid' | 'unused', a slice of events,
--           outline or ''} | {archived, copy, the same with no events} | {missing} | {damaged}
local head = require 'lib/head'
local slices = require 'lib/slices'
local versions = require 'lib/versions'

local session, problem = head.open(keys)
if not session then return { problem } end

local first, outline = 1, ''
if args.by_outline then
  local stored = redis.call('HMGET', keys.head, 'outline:last', 'outline:start', 'outline')
  if stored[1] and slices.has(session, stored[1]) then
    first, outline = tonumber(stored[2]), stored[3]
  end
elseif args.since and not session.archived then
  first = slices.first_since(session, args.since)
elseif args.recent then
  first = math.max(1, session.count - args.recent + 1)
end

local cache, events = 'unused', {}
if args.cached_last ~= '' and not session.archived then
  local cached_count, cached_write = head.split(args.cached_last)
  if cached_count >= session.count and args.cached_last ~= session.last then
    cache = 'invalid'
  elseif first <= cached_count + 1 and args.cached_first <= math.max(first, cached_count) then
    local previous
    events, previous = slices.events(slices.read_from(session, cached_count + 1))
    cache = (args.cached_last == session.last or previous == cached_write) and 'valid' or 'invalid'
  end
end
if cache ~= 'valid' and not session.archived then
  events = slices.events(slices.read_from(session, first))
end

local copy = args.recent ~= 0 and session.archived
return {
  copy and 'archived' or 'ok', copy or '', session.epoch, session.last, session.time, session.ttl,
  redis.call('HGETALL', keys.session_state),
  versions.unless_known(keys.user_state, args.user_version),
  versions.unless_known(keys.app_state, args.app_version),
  first, cache, events, outline,
}
