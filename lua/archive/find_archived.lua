#!lua flags=no-writes
-- Says for each of some sessions which copy has its events.
-- Owner:   a partition
-- Replies: {ok, each one's copy or ''}

local copies = {}
for i, key in ipairs(args.heads) do
  copies[i] = redis.call('HGET', key, 'archived') or ''
end
return { 'ok', copies }
