#!lua flags=no-writes
-- Reads one slice of an index, in no order. Unlike a walk by time, a scan cannot miss a session
-- whose time changes meanwhile.
-- Owner:   a partition or a user
-- Replies: {ok, next cursor, members and times}

local index = keys.user_by_time or keys.partition_by_time
local found = redis.call('ZSCAN', index, args.cursor, 'COUNT', 500)
return { 'ok', found[1], found[2] }
