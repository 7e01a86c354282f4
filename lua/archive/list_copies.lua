#!lua flags=no-writes
-- Reads some entries of one of the partition's lists of copies, in order.
-- Owner:   a partition
-- Replies: {ok, entries, 1 for each that is erased and 0 for the others,
--           the partition's store id or ''}

local entries, erased = redis.call('ZRANGE', args.list,
  '(' .. args.after, '(' .. args.before, 'BYLEX', 'LIMIT', 0, 100), {}
for i, entry in ipairs(entries) do
  erased[i] = redis.call('ZRANK', args.erased, entry) and 1 or 0
end
return { 'ok', entries, erased, redis.call('HGET', keys.layout, 'archive') or '' }
