#!lua flags=no-writes
-- Reads one task.
-- Owner:   a partition
-- Replies: {ok, its session's name in the indexes, its record} | {missing}
local found = redis.call('HMGET', args.key, 'member', args.id)
return found[2] and { 'ok', found[1], found[2] } or { 'missing' }
