-- Each state hash has a version: the id of the last write to it. A writer that names the version
-- it knows gets the hash back only if others have changed that.

local versions = {}

versions.HASHES = { app = keys.app_state, user = keys.user_state, session = keys.session_state }
-- No state key can have this name, as it is not UTF-8.
local FIELD = '\255version'

-- After a change. A hash whose last key is removed must not live on for its version alone.
function versions.record(hash, write_id)
  redis.call('HDEL', hash, FIELD)
  if redis.call('EXISTS', hash) == 1 then
    redis.call('HSET', hash, FIELD, write_id)
  end
end

-- A hash's keys and records, or 'same' if it has the version that the reader knows.
function versions.unless_known(hash, version)
  return version ~= '' and redis.call('HGET', hash, FIELD) == version and 'same'
    or redis.call('HGETALL', hash)
end

-- Those of the `known` scopes whose version is another by now.
function versions.outdated(known)
  local scopes = {}
  for _, each in ipairs(known) do
    if (redis.call('HGET', versions.HASHES[each.scope], FIELD) or '') ~= each.version then
      scopes[#scopes + 1] = each.scope
    end
  end
  return scopes
end

-- Each scope, with its keys and records.
function versions.read(scopes)
  local found = {}
  for i, scope in ipairs(scopes) do
    found[i] = { scope, redis.call('HGETALL', versions.HASHES[scope]) }
  end
  return found
end

return versions
