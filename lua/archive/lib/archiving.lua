-- What beginning and committing a copy have in common.
local archiving = {}

-- A partition lists every copy that it has let an archiver write to SQL: first as pending, then as
-- committed, until its rows are deleted. A third list has those of them whose owner was erased,
-- which get no grace.
function archiving.entry()
  return args.member .. ':' .. args.copy
end

-- A recent event, a turn that is held or waited for, or an unfinished run.
function archiving.is_in_use(session)
  return tonumber(session.time) > args.idle_since or redis.call('EXISTS', keys.turn) == 1
    or redis.call('ZRANK', args.run_schedule, args.member) ~= false
end

return archiving
