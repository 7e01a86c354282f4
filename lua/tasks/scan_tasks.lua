#!lua flags=no-writes
-- Reads the tasks of some sessions, as far as one slice goes. The cursor is for the first hash.
-- Owner:   a partition
-- Replies: {ok, the fields and values found in each hash, the cursor for the last of those, or 0}
local SLICE_FIELDS = 500

local found, cursor, count = {}, args.cursor, 0
for i, key in ipairs(args.hashes) do
  local reply = redis.call('HSCAN', key, cursor, 'COUNT', SLICE_FIELDS)
  cursor, found[i], count = reply[1], reply[2], count + #reply[2] / 2
  if cursor ~= '0' or count >= SLICE_FIELDS then break end
end
return { 'ok', found, cursor }
