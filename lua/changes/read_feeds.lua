#!lua flags=no-writes
-- Reads what follows a position in each of some feeds.
-- Owner:   a partition
-- Replies: {ok, now, the layout's fields, pending intent,
--           for each feed {mark of its last entry or '-', entries}}
local intent = require 'lib/intent'

local SLICE_ENTRIES, STEP = 128, 8

local function entries_after(key, id)
  local entries, bytes = {}, 0
  while #entries < SLICE_ENTRIES and bytes < call.SLICE_BYTES do
    local found = redis.call('XRANGE', key, '(' .. id, '+', 'COUNT', STEP)
    for _, entry in ipairs(found) do
      entries[#entries + 1] = entry
      id, bytes = entry[1], bytes + #(entry[2][10] or '')
    end
    if #found < STEP then break end
  end
  return entries
end

local feeds = {}
for i, after in ipairs(args.after) do
  local last = redis.call('XREVRANGE', after.feed, '+', '-', 'COUNT', 1)[1]
  feeds[i] = {
    last and last[1] .. '/' .. last[2][2] or '-',
    after.id ~= '' and entries_after(after.feed, after.id) or {},
  }
end
return { 'ok', call.now, redis.call('HGETALL', keys.layout), intent.pending(), feeds }
