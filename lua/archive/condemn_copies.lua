#!lua flags=allow-oom
-- Finds the copies that no session needs, and makes sure that none ever will. An archiver at work
-- keeps its copy, unless the caller says that it is overdue. With `erases`, it notes that the
-- listed ones must go at once, in case the caller cannot reach their rows.
-- Owner:   a partition
-- Replies: {ok, 1 for each copy that is not needed and 0 for the others}

local verdicts = {}
for i, copy in ipairs(args.copies) do
  local found = redis.call('HMGET', copy.head, 'archived', 'archiving')
  if found[2] == copy.id and copy.is_overdue then
    redis.call('HDEL', copy.head, 'archiving')
    found[2] = false
  end
  verdicts[i] = (found[1] == copy.id or found[2] == copy.id) and 0 or 1
  if args.erases and verdicts[i] == 1 and (redis.call('ZRANK', args.lists.pending, copy.entry)
    or redis.call('ZRANK', args.lists.committed, copy.entry)) then
    redis.call('ZADD', args.lists.erased, 0, copy.entry)
  end
end
-- Gives WAIT a write to wait for. A failover that undid a restore would bring back a need for rows.
local store = redis.call('HGET', keys.layout, 'archive')
if store then redis.call('HSET', keys.layout, 'archive', store) end
return { 'ok', verdicts }
