#!lua flags=allow-oom
-- Forgets copies whose rows are deleted.
-- Owner:   a partition
-- Replies: {ok}

redis.call('ZREM', args.lists.pending, unpack(args.entries))
redis.call('ZREM', args.lists.committed, unpack(args.entries))
redis.call('ZREM', args.lists.erased, unpack(args.entries))
return { 'ok' }
