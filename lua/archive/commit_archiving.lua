#!lua flags=allow-oom
-- Drops a session's events, if `copy` is still the one named and holds all of them.
-- Owner:   a session
-- Replies: {ok} | {changed} | {missing} | {damaged}
local archiving = require 'archive/lib/archiving'
local head = require 'lib/head'

local refusal = guard.wrong_type(args.lists.committed, 'zset')
if refusal then return refusal end
local session, problem = head.open(keys)
if not session then return { problem } end
if redis.call('HGET', keys.head, 'archiving') ~= args.copy or session.last ~= args.last
  or archiving.is_in_use(session) then
  return { 'changed' }
end

call.record_layout()
redis.call('HSET', keys.head, 'archived', args.copy,
  'hashes', redis.call('EXISTS', keys.session_state))
redis.call('HDEL', keys.head, 'archiving', 'outline', 'outline:last', 'outline:start')
redis.call('UNLINK', keys.events, keys.digests)
redis.call('ZREM', args.lists.pending, archiving.entry())
redis.call('ZADD', args.lists.committed, 0, archiving.entry())
return request.conclude('ok')
