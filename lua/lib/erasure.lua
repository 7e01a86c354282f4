-- Takes deleted values out of a user's feed. The caller records the deletion next, which also gives
-- the feed its expiry again.
--
-- A stream's entry cannot be changed in place, so the feed is copied. A long one takes several
-- calls, and nothing that a reader can see changes before the last.
local feed = require 'lib/feed'

local erasure = {}

local OVERWRITTEN, NOTICE, SESSION = 8, 10, 12
local SLICE_ENTRIES, SLICE_BYTES = 300, call.SLICE_BYTES / 2
-- How long a caller that has died keeps others from erasing.
local COPY_MS = 5000

local copy, progress = args.feed_copy.entries, args.feed_copy.progress

function erasure.of_user()
  feed.keep_tail()
  redis.call('UNLINK', keys.user_feed, copy, progress)
end

-- Returns the entries behind the id `after`, and whether they are the last.
local function slice(after)
  local entries, bytes = {}, 0
  while #entries < SLICE_ENTRIES and bytes < SLICE_BYTES do
    local entry = redis.call('XRANGE', keys.user_feed, '(' .. after, '+', 'COUNT', '1')[1]
    if not entry then return entries, true end
    entries[#entries + 1], after, bytes = entry, entry[1], bytes + #entry[2][NOTICE]
  end
  return entries, false
end

local function replace_feed()
  local first = redis.call('XRANGE', keys.user_feed, '-', '+', 'COUNT', '1')[1]
  feed.keep_tail()
  redis.call('UNLINK', keys.user_feed)
  if first and redis.call('EXISTS', copy) == 1 then
    redis.call('XTRIM', copy, 'MINID', first[1]) -- what the feed has dropped meanwhile
    redis.call('RENAME', copy, keys.user_feed)
  end
end

-- Puts the notice of the deletion in place of each of the session's changes. The entries keep their
-- marks, so that subscribers can pass over them without a gap.
-- Returns the reply {more} or {busy}, which ask for the same call again, or else nil and whether
-- any change was found.
function erasure.of_session(notice, was_stored)
  local so_far = redis.call('HMGET', progress, 'write', 'after', 'found')
  if so_far[1] and so_far[1] ~= args.write_id then return { 'busy' } end
  local entries, is_last = slice(so_far[2] or '0-0')
  local tag, first_kept, found = feed.session_tag(), 1, so_far[3] == '1'
  for i, entry in ipairs(entries) do
    local fields = entry[2]
    if fields[SESSION] == tag then
      found = true
      fields[OVERWRITTEN], fields[NOTICE], fields[SESSION] = '[]', notice, 'erased'
    elseif was_stored and not fields[SESSION] then
      -- Format 1 has entries that do not say whose values they hold. The feed is cut behind them.
      first_kept, found = i + 1, true
    end
  end
  if first_kept > 1 or not so_far[1] then redis.call('UNLINK', copy) end
  if found or not is_last then
    for i = first_kept, #entries do
      redis.call('XADD', copy, entries[i][1], unpack(entries[i][2]))
    end
  end
  if not is_last then
    redis.call('HSET', progress,
      'write', args.write_id, 'after', entries[#entries][1], 'found', found and 1 or 0)
    redis.call('PEXPIREAT', progress, call.now + COPY_MS)
    redis.call('PEXPIREAT', copy, call.now + 2 * COPY_MS)
    return { 'more' }
  end
  if found then replace_feed() end
  redis.call('UNLINK', copy, progress)
  return nil, found
end

return erasure
