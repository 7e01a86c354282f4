-- Takes deleted values out of a user's feed. The caller records the deletion next, which also gives
-- the feed its expiry again.
local feed = require 'lib/feed'

local erasure = {}

local OVERWRITTEN, NOTICE, SESSION = 8, 10, 12

function erasure.of_user()
  feed.keep_tail()
  redis.call('UNLINK', keys.user_feed)
end

-- Puts the notice of the deletion in place of each of the session's changes. The entries keep their
-- marks, so that subscribers can pass over them without a gap. Returns whether any was found.
function erasure.of_session(notice, was_stored)
  local entries, tag = redis.call('XRANGE', keys.user_feed, '-', '+'), feed.session_tag()
  local first_kept, found = 1, false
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
  if found then
    erasure.of_user() -- a stream's entry cannot be changed in place
    for i = first_kept, #entries do
      redis.call('XADD', keys.user_feed, entries[i][1], unpack(entries[i][2]))
    end
  end
  return found
end

return erasure
