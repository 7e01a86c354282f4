#!lua flags=no-writes
-- Reads a slice of the items behind the caller's last one, or from the first if the log lacks that.
-- Owner:   a user
-- Replies: {ok, how many items the log has, the number of the first one read, items}
local stamps = require 'memory/lib/stamps'

-- The caller indexes a slice without yielding to its event loop.
local SLICE_ITEMS = 200

local count = tonumber(redis.call('HGET', keys.memory, 'count') or 0)
local first = stamps.match(args.last, args.last_stamp) and args.last + 1 or 1
local items, bytes = {}, 0
while first + #items <= count and #items < SLICE_ITEMS and bytes < call.SLICE_BYTES do
  local item = redis.call('HGET', keys.memory, call.digits(first + #items))
  items[#items + 1], bytes = item, bytes + #item
end
return { 'ok', count, first, items }
