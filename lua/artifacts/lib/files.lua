-- The hash with the owner's artifacts. docs/internals/stored-format.md lists its fields.

local files = { hash = keys.session_artifacts or keys.user_artifacts }

local FEW_FIELDS = 4000

-- Whether all its fields can be named at once. That also is the way for a user who may not count.
function files.has_few_fields(hash)
  local count = redis.pcall('HLEN', hash)
  return type(count) ~= 'number' or count <= FEW_FIELDS
end

-- How many versions a file has.
function files.count(file)
  return tonumber(redis.call('HGET', files.hash, file) or 0)
end

-- `what` is 'details' or 'part'.
function files.field(file, version, what)
  return string.format('%s:%d:%s', file, version, what)
end

return files
