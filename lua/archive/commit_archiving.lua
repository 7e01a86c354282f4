#!lua flags=allow-oom
-- Drops a session's events, if `copy` is still the one named and holds all of them.
-- Owner:   a session
-- Replies: {ok} | {changed} | {missing} | {damaged}
local head = require 'lib/head'
local listing = require 'archive/lib/listing'
local usage = require 'archive/lib/usage'

local refusal = guard.wrong_type(listing.committed, 'zset')
if refusal then return refusal end
local session, problem = head.open(keys)
if not session then return { problem } end
if redis.call('HGET', keys.head, 'archiving') ~= args.copy or session.last ~= args.last
  or tonumber(session.time) > args.idle_since or usage.is_in_use() then
  return { 'changed' }
end

call.record_layout()
redis.call('HSET', keys.head, 'archived', args.copy,
  'hashes', redis.call('EXISTS', keys.session_state))
redis.call('HDEL', keys.head, 'archiving', 'outline', 'outline:last', 'outline:start')
redis.call('UNLINK', keys.events, keys.digests)
redis.call('ZREM', listing.pending, listing.entry(args.copy))
redis.call('ZADD', listing.committed, 0, listing.entry(args.copy))
return request.conclude('ok')
