-- Stores and removes a session's head, and decides how long it and its user's data live.
local head = require 'lib/head'

local retention = {}

function retention.keep_user_data()
  local user_keys = { keys.user_state, keys.user_artifacts, keys.memory }
  if call.settings.user_ttl > 0 then
    require('lib/expiry').keep_user_data(user_keys, call.settings.user_ttl)
  else
    for _, key in ipairs(user_keys) do
      redis.call('PERSIST', key)
    end
  end
end

-- Stores a session's head, restarts its lifetime and lists it as `member`.
function retention.save(session, member)
  local ttl = session.ttl == 'default' and call.settings.ttl or tonumber(session.ttl)
  local expires = ttl > 0 and call.digits(call.now + ttl) or nil
  head.write(keys, session, expires)
  redis.call('ZADD', keys.user_by_time, session.time, member)
  redis.call('ZADD', keys.partition_by_time, session.time, member)
  if expires or not session.lasting then
    require('lib/expiry').set(member, expires)
  elseif redis.call('EXISTS', keys.user_by_expiry, keys.partition_by_expiry) > 0 then
    require('lib/expiry').sweep()
  end
  retention.keep_user_data()
end

-- Returns whether anything of the session was there.
function retention.clear_session()
  return redis.call('UNLINK', keys.head, keys.session_state, keys.events, keys.digests) > 0
end

return retention
