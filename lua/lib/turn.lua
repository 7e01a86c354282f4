-- A session's one queue. A ticket is a token with a lease: it waits in line, then holds the turn.
local turn = {}

-- For this long after its lease, a frozen holder can still go on if no one else came.
local ABANDONED_MS = 3600000

local judged_at = call.now

local function leave_queue(token)
  redis.call('ZREM', keys.turn_queue, token)
  redis.call('HDEL', keys.turn, token)
end

-- The holder's token, or false. Its lease may have run out.
function turn.holder()
  return redis.call('HGET', keys.turn, 'holder')
end

-- When a ticket's lease ends, whether it waits or holds the turn. 0 if there is no such ticket.
function turn.lease_end(token)
  if not token then return 0 end
  return tonumber(redis.call('HGET', keys.turn, turn.holder() == token and 'until' or token) or 0)
end

function turn.is_live(token)
  return turn.lease_end(token) > judged_at
end

-- Nobody can renew during an outage, so a lease that ran out in one still counts. `outage_ms` is
-- how long ago the caller's last one began. A request that was held up has just been through one.
function turn.allow_for_outage(outage_ms, lease_ms)
  judged_at = request.age() > lease_ms / 4 and 0 or call.now - outage_ms
end

-- Ends the holder's lease, whatever the outages, but leaves it the turn until another takes it.
function turn.end_lease()
  redis.call('HSET', keys.turn, 'until', 0)
end

-- The ticket whose turn it is, or is about to be. Waiters whose lease has run out are dropped.
function turn.first()
  if turn.is_live(turn.holder()) then return turn.holder() end
  while true do
    local waiter = redis.call('ZRANGE', keys.turn_queue, 0, 0)[1]
    if not waiter or turn.is_live(waiter) then return waiter end
    leave_queue(waiter)
  end
end

-- Places follow the clock, so that a ticket which comes back is still ahead of later ones.
function turn.next_place(behind)
  local last = redis.call('ZRANGE', keys.turn_queue, -1, -1, 'WITHSCORES')[2]
  return math.max(call.now, tonumber(last or 0) + 1, (behind or 0) + 1)
end

-- Returns whether there is such a ticket.
function turn.renew(token, lease_ms)
  local is_holder = turn.holder() == token
  if not is_holder and not redis.call('HGET', keys.turn, token) then return false end
  redis.call('HSET', keys.turn, is_holder and 'until' or token, call.now + lease_ms)
  local expires = math.max(call.now + lease_ms, turn.lease_end(turn.holder())) + ABANDONED_MS
  redis.call('PEXPIREAT', keys.turn, expires)
  redis.call('PEXPIREAT', keys.turn_queue, expires)
  return true
end

-- Renews the ticket. If there is none, it is put in the queue at `place`.
function turn.join(token, lease_ms, place)
  if turn.renew(token, lease_ms) then return end
  redis.call('ZADD', keys.turn_queue, call.digits(place), token)
  redis.call('HSET', keys.turn, token, 0)
  turn.renew(token, lease_ms)
end

-- Gives the turn to a ticket that has joined, if it is first. Returns whether it holds the turn.
function turn.take(token)
  local holder = turn.holder()
  if holder == token then return true end
  if turn.first() ~= token then return false end
  redis.call('HSET', keys.turn, 'holder', token, 'until', turn.lease_end(token))
  leave_queue(token)
  -- The last holder may only be frozen. A new epoch makes every Session that it has stale.
  local epoch = holder and redis.call('HGET', keys.head, 'epoch')
  if epoch then
    redis.call('HSET', keys.head, 'epoch', string.match(epoch, '^%d+') .. '.' .. token)
  end
  return true
end

-- Ends the ticket. Returns whether it held the turn.
function turn.leave(token)
  leave_queue(token)
  return turn.holder() == token and redis.call('HDEL', keys.turn, 'holder', 'until') > 0
end

-- Only a cue to ask again: 'frames', or 'status' for anything else. It may fail, as in lib/feed.
function turn.wake(what)
  redis.pcall('PUBLISH', keys.turn .. ':runs' .. call.settings.channel_suffix, what)
end

return turn
