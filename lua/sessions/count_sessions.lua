#!lua flags=no-writes
-- Counts a partition's sessions, without those that have expired but are still listed.
-- Owner:   a partition
-- Replies: {ok, count}

local expired = redis.call('ZCOUNT', keys.partition_by_expiry, '-inf', call.digits(call.now))
return { 'ok', redis.call('ZCARD', keys.partition_by_time) - expired }
