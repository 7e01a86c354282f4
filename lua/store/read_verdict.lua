#!lua flags=no-writes
-- Tells a reader whether an intent is the last that was committed in this partition.
-- Owner:   a partition
-- Replies: {ok} | {not_committed}

local committed = redis.call('HGET', keys.verdicts, 'committed')
return { committed == args.intent_id and 'ok' or 'not_committed' }
