#!lua flags=no-writes
-- Lists some of a partition's sessions that may have an orphan.
-- Owner:   a partition
-- Replies: {ok, members, the milliseconds until another may have one, if any has a run}

local now = call.digits(call.now)
local due = redis.call('ZRANGE', args.schedule, '-inf', now, 'BYSCORE', 'LIMIT', 0, args.limit)
local following = redis.call('ZRANGE', args.schedule, '(' .. now, '+inf', 'BYSCORE',
  'LIMIT', 0, 1, 'WITHSCORES')[2]
return { 'ok', due, following and tonumber(following) - call.now }
