-- Other features keep data beside a session, which may outlast its place in the session indexes.
-- For each user, an index lists those sessions by expiry time, so that delete_user finds them.

local attachments = {}

-- An index expires with its last member, as no write may ever come to sweep it.
local function fit(index)
  local due = redis.call('ZRANGE', index, '-inf', '(' .. call.digits(call.now), 'BYSCORE',
    'LIMIT', 0, 16)
  if #due > 0 then
    redis.call('ZREM', index, unpack(due))
  end
  if redis.call('ZCOUNT', index, '+inf', '+inf') > 0 then
    redis.call('PERSIST', index)
  else
    local last = tonumber(redis.call('ZRANGE', index, -1, -1, 'WITHSCORES')[2] or 0)
    redis.call('PEXPIREAT', index, call.digits(last))
  end
end

-- Lists `member` until `moment`, or for ever if that is nil.
function attachments.list(index, member, moment)
  redis.call('ZADD', index, moment and call.digits(moment) or '+inf', member)
  fit(index)
end

-- The same, but never for a shorter time than it already has.
function attachments.note(index, member, moment)
  redis.call('ZADD', index, 'GT', moment and call.digits(moment) or '+inf', member)
  fit(index)
end

function attachments.unlist(index, member)
  if redis.call('ZREM', index, member) > 0 then
    fit(index)
  end
end

return attachments
