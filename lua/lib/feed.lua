-- Records a change in a capped stream and publishes it. An entry's mark is "<id>/<write id>", and
-- each entry names the mark before it, which is how a subscriber proves that it missed nothing.

local feed = {}

local FEED_BYTES = 8 * 1048576
local POINTERS_PER_ENTRY = 100

local settings = call.settings
local OLDEST_KEPT = call.digits(math.max(0, call.now - settings.feed_ttl))
local messages, tails = {}, {}

-- Where a feed ends. It is read once, however many entries this script adds.
local function tail_of(key)
  if not tails[key] then
    local tail = { moment = call.now, number = 0, mark = '-', offset = 0 }
    local last = redis.call('XREVRANGE', key, '+', '-', 'COUNT', '1')[1]
    if last then
      local id, fields = last[1], last[2]
      local moment, number = string.match(id, '(%d+)-(%d+)')
      if tonumber(moment) >= call.now then
        tail.moment, tail.number = tonumber(moment), tonumber(number) + 1
      end
      tail.mark = id .. '/' .. fields[2]
      tail.offset = fields[5] == 'offset' and tonumber(fields[6]) + #fields[8] + #fields[10]
    end
    tails[key] = tail
  end
  return tails[key]
end

-- Returns the new entry's id, its mark and the mark before it.
local function add(key, length, write_id, ...)
  local tail = tail_of(key)
  local id, previous = string.format('%.0f-%d', tail.moment, tail.number), tail.mark
  redis.call('XADD', key, 'MAXLEN', length, id, 'write', write_id, 'previous', previous, ...)
  if not tail.renewed then
    redis.call('XTRIM', key, 'MINID', OLDEST_KEPT)
    redis.call('PEXPIREAT', key, tail.moment + settings.feed_ttl)
  end
  tail.number, tail.mark, tail.renewed = tail.number + 1, id .. '/' .. write_id, true
  return id, tail.mark, previous
end

-- An entry's offset counts the bytes of all that came before it.
local function trim_to_bytes(key, total)
  while total > FEED_BYTES do
    local length = redis.call('XLEN', key)
    local first = redis.call('XRANGE', key, '-', '+', 'COUNT', 1)[1]
    if length == 1 or total - tonumber(first[2][6]) <= FEED_BYTES then
      return
    end
    redis.call('XTRIM', key, 'MAXLEN', length - 1)
  end
end

local function announce(key, mark, previous, source, change)
  messages[#messages + 1] = {
    key .. settings.channel_suffix,
    mark .. ' ' .. previous .. ' ' .. source .. ' ' .. change.overwritten .. '\n' .. change.notice,
  }
end

-- Marks the entries that hold this session's own values. Like the turn's key, it hides the ids.
function feed.session_tag()
  return string.sub(keys.turn, -16)
end

-- `change` has a scope, a notice, and the keys that it overwrote as JSON.
function feed.record(change, write_id)
  local key = change.scope == 'app' and keys.app_feed or keys.user_feed
  local source, tail = string.match(key, '.*:(.*)'), tail_of(key)
  call.record_feed_ttl()
  local id, mark, previous = add(key, settings.feed_length, write_id,
    'offset', call.digits(tail.offset), 'overwritten', change.overwritten, 'change', change.notice,
    'session', change.scope == 'session' and not change.is_deletion and feed.session_tag() or '')
  tail.offset = tail.offset + #change.overwritten + #change.notice
  trim_to_bytes(key, tail.offset)
  announce(key, mark, previous, source, change)
  if change.scope ~= 'app' then
    local _, pointer, before = add(keys.pointers, settings.feed_length * POINTERS_PER_ENTRY,
      write_id, 'source', source, 'entry', id)
    announce(keys.pointers, pointer, before, source, change)
  end
end

-- Reads the end of the user's feed now, so that the next entry joins it even if it is then erased.
function feed.keep_tail()
  tail_of(keys.user_feed)
end

-- Comes last, and may fail: a user without channel rights must still be able to write.
function feed.publish()
  for _, message in ipairs(messages) do
    redis.pcall('PUBLISH', message[1], message[2])
  end
end

return feed
