-- A session's turn: a lease in a hash, and the waiters in order of arrival.

local turn = {}

-- For this long after its lease, a frozen holder can still go on if no one else came.
local ABANDONED_MS = 3600000

local function leave_queue(waiter)
  redis.call('ZREM', keys.turn_queue, waiter)
  redis.call('HDEL', keys.turn, waiter)
end

local function first_live_waiter(token)
  while true do
    local waiter = redis.call('ZRANGE', keys.turn_queue, 0, 0)[1]
    if not waiter or waiter == token
      or tonumber(redis.call('HGET', keys.turn, waiter) or 0) > call.now then
      return waiter
    end
    leave_queue(waiter)
  end
end

-- The holder's token or false, and whether its lease is still running.
function turn.holder()
  local found = redis.call('HMGET', keys.turn, 'holder', 'until')
  return found[1], found[1] and tonumber(found[2]) > call.now
end

function turn.extend(token, lease_ms)
  redis.call('HSET', keys.turn, 'holder', token, 'until', call.now + lease_ms)
  redis.call('PEXPIREAT', keys.turn, call.now + lease_ms + ABANDONED_MS)
end

-- Returns nil once the turn is the token's. Until then it keeps the token in the queue for
-- `patience_ms`, and returns the number of waiters ahead.
function turn.take(token, lease_ms, patience_ms)
  local holder, is_live = turn.holder()
  if holder ~= token then
    local first = first_live_waiter(token)
    if is_live or (first and first ~= token) then
      local last = redis.call('ZRANGE', keys.turn_queue, -1, -1, 'WITHSCORES')
      redis.call('ZADD', keys.turn_queue, 'NX', tonumber(last[2] or 0) + 1, token)
      redis.call('HSET', keys.turn, token, call.now + patience_ms)
      redis.call('PEXPIREAT', keys.turn_queue, call.now + lease_ms + ABANDONED_MS)
      redis.call('PEXPIREAT', keys.turn, call.now + lease_ms + ABANDONED_MS)
      return redis.call('ZRANK', keys.turn_queue, token)
    end
    leave_queue(token)
    -- The last holder may only be frozen. A new epoch makes every Session that it has stale.
    local epoch = holder and redis.call('HGET', keys.head, 'epoch')
    if epoch then
      redis.call('HSET', keys.head, 'epoch', string.match(epoch, '^%d+') .. '.' .. token)
    end
  end
  turn.extend(token, lease_ms)
end

-- Gives up the turn, or waiting for it. Returns whether the token held it.
function turn.leave(token)
  leave_queue(token)
  return turn.holder() == token and redis.call('HDEL', keys.turn, 'holder', 'until') > 0
end

return turn
