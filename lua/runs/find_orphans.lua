#!lua flags=no-writes
-- Lists some of a partition's sessions that have a run whose keeper is gone.
-- Owner:   a partition
-- Replies: {ok, members}

return { 'ok', redis.call('ZRANGE', args.schedule, '-inf', call.digits(call.now),
  'BYSCORE', 'LIMIT', 0, args.limit) }
