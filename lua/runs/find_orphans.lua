#!lua flags=no-writes
-- Lists some of a partition's sessions that may have an orphan.
-- Owner:   a partition
-- Replies: {ok, members}

return { 'ok', redis.call('ZRANGE', args.schedule, '-inf', call.digits(call.now),
  'BYSCORE', 'LIMIT', 0, args.limit) }
