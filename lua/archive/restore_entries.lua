#!lua
-- Puts back those of some consecutive entries that the stream lacks, so that restorers who meet
-- help each other. The session counts as archived until the last is back.
-- Owner:   a session
-- Replies: {ok} once the session no longer needs this copy | {more, how many entries it has}
--          | {missing} | {damaged}
local head = require 'lib/head'

local session, problem = head.open(keys)
if not session then return { problem } end
if session.archived ~= args.copy then return { 'ok' } end

local length = redis.call('XLEN', keys.events)
for _, entry in ipairs(args.entries) do
  if head.split(entry.id) == length + 1 then
    redis.call('XADD', keys.events, entry.id,
      'previous', entry.previous, 'newest', entry.newest, 'event', entry.event)
    length = length + 1
  end
end
for _, digest in ipairs(args.digests) do
  redis.call('HSET', keys.digests, digest.digest, digest.entry)
end
if not session.lasting then
  local expires = redis.call('HGET', keys.head, 'expires')
  redis.call('PEXPIREAT', keys.events, expires)
  redis.call('PEXPIREAT', keys.digests, expires)
end
if length < session.count then return { 'more', length } end

redis.call('HDEL', keys.head, 'archived')
redis.call('HSET', keys.head, 'hashes', redis.call('EXISTS', keys.session_state, keys.digests))
return { 'ok' }
