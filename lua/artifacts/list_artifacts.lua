#!lua flags=no-writes
-- Reads the names of a user's files and of a session's, and none of their content. Of many, it
-- reads some, and a name may come twice. A cursor is '0' at the start, and '' behind the end.
-- Owner:   a session or a user
-- Replies: {ok, {the next cursor, sealed names} for the user, the same for the session}
local files = require 'artifacts/lib/files'

-- Redis 7.0 copies the value of each field that it passes.
local SCANNED_AT_ONCE = 256

local function names_in(hash, cursor)
  local names = {}
  if not hash or cursor == '' then return { '', names } end
  if files.has_few_fields(hash) then
    for _, field in ipairs(redis.call('HKEYS', hash)) do
      if string.sub(field, -5) == ':name' then
        names[#names + 1] = redis.call('HGET', hash, field)
      end
    end
    return { '', names }
  end
  local found = redis.call('HSCAN', hash, cursor, 'MATCH', '*:name', 'COUNT', SCANNED_AT_ONCE)
  for i = 2, #found[2], 2 do
    names[#names + 1] = found[2][i]
  end
  return { found[1] ~= '0' and found[1] or '', names }
end

return {
  'ok',
  names_in(keys.user_artifacts, args.user_cursor),
  names_in(keys.session_artifacts, args.session_cursor),
}
