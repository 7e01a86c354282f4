#!lua flags=no-writes
-- Reads the entries that a partition's pointers name, in order, as far as one reply should go.
-- Owner:   a partition
-- Replies: {ok, for each pointer the entry's fields, or none if it is gone}

local found, bytes = {}, 0
for i, target in ipairs(args.targets) do
  local entry = redis.call('XRANGE', target.feed, target.id, target.id)[1]
  found[i] = entry and entry[2] or {}
  bytes = bytes + (entry and #entry[2][10] or 0)
  if bytes >= call.SLICE_BYTES then break end
end
return { 'ok', found }
