-- What keeps a session out of the archive, however old its last event is.

local usage = {}

-- A turn that is held or waited for, or an unfinished run.
function usage.is_in_use()
  return redis.call('EXISTS', keys.turn) == 1
    or redis.call('ZRANK', args.run_schedule, args.member) ~= false
end

return usage
