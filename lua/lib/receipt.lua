-- A write leaves a receipt, by which it knows itself if it is sent again.
local call = require 'call'
local keys = require 'keys'

local receipt = {}

function receipt.leave()
  redis.call('SET', keys.receipt, '1', 'PX', call.settings.receipt_ttl)
end

-- Whether this write was applied before. If so the receipt is written again, so that a WAIT
-- behind the resend covers the first attempt.
function receipt.is_resend()
  if redis.call('EXISTS', keys.receipt) == 0 then
    return false
  end
  receipt.leave()
  return true
end

return receipt
