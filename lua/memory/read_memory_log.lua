#!lua flags=no-writes
-- Reads a slice of the items behind the caller's last one. It starts from the first if the log is
-- not the one that the caller has seen, or has swept erasures that the caller has not.
-- Owner:   a user
-- Replies: {ok, how many items the log has had, the number of the first one read, items or '' for
--           those swept, the caller's next anchor, its stamp}
local stamps = require 'memory/lib/stamps'

-- The caller indexes a slice without yielding to its event loop.
local SLICE_ITEMS, SLICE_NUMBERS = 200, 1000

local found = redis.call('HMGET', keys.memory, 'count', 'swept')
local count, swept = tonumber(found[1] or 0), tonumber(found[2] or 0)
local goes_on = args.last > 0 and args.anchor >= swept and stamps.match(args.anchor, args.stamp)
local first = goes_on and args.last + 1 or 1
local last = math.min(count, first + SLICE_NUMBERS - 1)
local items, present, bytes = {}, 0, 0
while first + #items <= last and present < SLICE_ITEMS and bytes < call.SLICE_BYTES do
  local item = redis.call('HGET', keys.memory, call.digits(first + #items)) or ''
  items[#items + 1], present, bytes = item, present + math.min(#item, 1), bytes + #item
end
local anchor = goes_on and math.max(args.anchor, args.last + #items) or count
return { 'ok', count, first, items, anchor, stamps.of(anchor) }
