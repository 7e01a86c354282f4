-- Stores and removes a session's head, and decides how long it and its user's data live.
local head = require 'lib/head'

local retention = {}

local function users_may_expire()
  return call.settings.user_ttl > 0 or not call.has_lasting_users
end

function retention.keep_user_data()
  if users_may_expire() then require('lib/expiry').keep_user_data(call.settings.user_ttl) end
end

local function ttl_of(session)
  return session.ttl == 'default' and call.settings.ttl or tonumber(session.ttl)
end

local has_expiring

local function sessions_may_expire()
  has_expiring = has_expiring or redis.call('EXISTS', keys.user_by_expiry, keys.partition_by_expiry)
  return has_expiring > 0
end

-- Whether saving the session takes lib/expiry.
function retention.needs_expiry(session)
  return ttl_of(session) > 0 or not session.lasting or users_may_expire() or sessions_may_expire()
end

-- Stores a session's head, restarts its lifetime and lists it as `member`.
function retention.save(session, member)
  local ttl = ttl_of(session)
  local expires = ttl > 0 and call.digits(call.now + ttl) or nil
  head.write(keys, session, expires)
  redis.call('ZADD', keys.user_by_time, session.time, member)
  redis.call('ZADD', keys.partition_by_time, session.time, member)
  if expires or not session.lasting then
    require('lib/expiry').set(member, expires)
  elseif sessions_may_expire() then
    require('lib/expiry').sweep()
  end
  retention.keep_user_data()
end

function retention.has_session()
  return redis.call('EXISTS', keys.head, keys.session_state, keys.events, keys.digests) > 0
end

-- Returns whether anything of the session was there.
function retention.clear_session()
  return redis.call('UNLINK', keys.head, keys.session_state, keys.events, keys.digests) > 0
end

return retention
