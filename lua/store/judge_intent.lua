#!lua flags=allow-oom
-- Says whether an intent's write was committed in this partition. A verdict is final, and is
-- written down each time so that WAIT can make it survive a failover.
-- Owner:   a partition
-- Replies: {ok, 'committed' | 'refused'} | {undecided}
local intent = require 'lib/intent'

if redis.call('HGET', keys.verdicts, 'committed') == args.intent_id then
  intent.commit(args.intent_id)
  return { 'ok', 'committed' }
end
if not args.withdrawn and not intent.refusal(args.intent_id) then return { 'undecided' } end

for _, field in ipairs(redis.call('HKEYS', keys.verdicts)) do
  if field ~= 'committed' and intent.is_overdue(field) then
    redis.call('HDEL', keys.verdicts, field)
  end
end
redis.call('HSET', keys.verdicts, args.intent_id, 'refused')
return { 'ok', 'refused' }
