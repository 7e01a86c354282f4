#!lua flags=no-writes
-- Reads the entries of an index that come before a given one, newest first.
-- Owner:   a partition or a user
-- Replies: {ok, members and times}

local index = keys.user_by_time or keys.partition_by_time

-- Lua's own < follows the server's locale; a sorted set orders by bytes.
local function precedes(a, b)
  for i = 1, math.min(#a, #b) do
    if a:byte(i) ~= b:byte(i) then
      return a:byte(i) < b:byte(i)
    end
  end
  return #a < #b
end

-- The given entry may be gone, and any number may share its time, so search for its rank.
local low = redis.call('ZCOUNT', index, '-inf', '(' .. args.time)
local high = redis.call('ZCOUNT', index, '-inf', args.time)
while low < high do
  local middle = math.floor((low + high) / 2)
  if precedes(redis.call('ZRANGE', index, middle, middle)[1], args.member) then
    low = middle + 1
  else
    high = middle
  end
end

local newer = redis.call('ZCARD', index) - low
local oldest = newer + args.limit - 1
return { 'ok', redis.call('ZRANGE', index, newer, oldest, 'REV', 'WITHSCORES') }
