-- Each item of a user's memory starts with a stamp, by which a reader knows the log up to there.

local stamps = { LENGTH = 18 }

function stamps.of(number)
  return string.sub(redis.call('HGET', keys.memory, call.digits(number)) or '', 1, stamps.LENGTH)
end

-- Whether the log up to `number` is the one a reader saw. A failover or an erasure reuses numbers.
function stamps.match(number, stamp)
  return stamps.of(number) == stamp
end

-- A polynomial hash of the write ids so far, in halves that Lua's numbers hold exactly. The last id
-- alone would not do: resent after a failover, a write may follow other items than it first did.
function stamps.after(number, write_id)
  local previous = stamps.of(number)
  local function half(from, to)
    local before = tonumber(string.sub(previous, from, to)) or 0
    return (before * 1000003 + tonumber(string.sub(write_id, from, to))) % 999999937
  end
  return string.format('%09.0f%09.0f', half(1, 9), half(10, 18))
end

return stamps
