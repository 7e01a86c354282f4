-- The hash with the owner's artifacts. docs/stored-format.md lists its fields.

local files = { hash = keys.session_artifacts or keys.user_artifacts }

-- How many versions a file has.
function files.count(file)
  return tonumber(redis.call('HGET', files.hash, file) or 0)
end

-- `what` is 'details' or 'part'.
function files.field(file, version, what)
  return string.format('%s:%d:%s', file, version, what)
end

return files
