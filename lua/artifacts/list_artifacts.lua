#!lua flags=no-writes
-- Reads the names of a user's files and of a session's, and none of their content.
-- Owner:   a session or a user
-- Replies: {ok, the user's sealed names, the session's}

local function names_in(hash)
  local names = {}
  for _, field in ipairs(hash and redis.call('HKEYS', hash) or {}) do
    if string.sub(field, -5) == ':name' then
      names[#names + 1] = redis.call('HGET', hash, field)
    end
  end
  return names
end

return { 'ok', names_in(keys.user_artifacts), names_in(keys.session_artifacts) }
