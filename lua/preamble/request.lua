-- Makes a write take effect at most once, and only while its caller may still be waiting.
--
-- The client sends a request again when it gets no reply, so an earlier sending may arrive at any
-- time. Each sending carries the request's deadline, by this server's clock, and the number of
-- sendings before it that got no reply. They share one receipt, which outlives the deadline.

local request = {}

-- _redis/client.py adds these two to each sending.
local deadline, unanswered = tonumber(ARGV[#ARGV - 1]), tonumber(ARGV[#ARGV])

local function write_receipt(...)
  redis.call('HSET', keys.receipt, ...)
  redis.call('PEXPIREAT', keys.receipt, math.max(deadline, call.now) + call.settings.receipt_ttl)
end

-- The reply for a sending that is late or void, or nil. If an earlier sending has concluded, this
-- sets `request.earlier_reply`.
function request.refusal()
  local receipt = redis.call('HMGET', keys.receipt, 'unanswered', 'status', 'detail')
  local status = receipt[2]
  if not status and (call.now > deadline or unanswered < tonumber(receipt[1] or 0)) then
    return { err = 'LATE the request arrived after its deadline' }
  end
  -- The caller will believe this sending's reply, even a refusal, so the earlier ones are void.
  -- This also gives WAIT, which covers only its own connection's writes, one to wait for.
  if unanswered > 0 then
    write_receipt('unanswered', unanswered)
  end
  request.earlier_reply = status and { status, receipt[3] } or nil
end

-- Milliseconds since the call began.
function request.age()
  return call.now - (deadline - call.settings.receipt_ttl)
end

-- Returns the reply, and keeps it for a later sending. For writes that must not be repeated.
function request.conclude(status, detail)
  write_receipt('status', status, 'detail', detail or '')
  return { status, detail or '' }
end

return request
