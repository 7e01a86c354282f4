-- The service's settings, the server's clock and the slot's layout.

local call = {}

call.settings = cjson.decode(ARGV[1])

local clock = redis.call('TIME')
call.now = tonumber(clock[1]) * 1000 + math.floor(tonumber(clock[2]) / 1000)

-- A script that reads many things stops once its reply has this many bytes.
call.SLICE_BYTES = 1048576

-- Data in these formats is valid as it stands. The first write to a slot records our own.
local OPENS = { ['1'] = true, ['1+archive'] = true, [call.settings.format] = true }

-- tostring would round to 14 digits.
function call.digits(number)
  return string.format('%.0f', number)
end

local layout = redis.call('HMGET', keys.layout,
  'format', 'partitions', 'feed_ttl', 'key', 'lasting_users')
call.stored_feed_ttl, call.stored_key = tonumber(layout[3] or ''), layout[4] or nil
-- No user's data in this slot has ever been given a lifetime.
call.has_lasting_users = layout[5] or not layout[1]

-- The reply for a replica that would misread this slot, or nil.
function call.disagreement()
  local ours = call.settings
  if layout[1] and (not OPENS[layout[1]] or layout[2] ~= ours.partitions) then
    return { 'layout', OPENS[layout[1]] and ours.format or layout[1], layout[2] }
  end
  -- Nothing here can object to a wrong partition count, so the app's own slot must be asked.
  if not layout[1] and ours.expects_layout then
    return { 'no_layout' }
  end
end

-- Replicas may differ in feed_ttl, and a subscriber must know the shortest that was lately in use.
local function note_last_use(feed_ttl)
  redis.call('HSET', keys.layout, 'feed_ttl:' .. call.digits(feed_ttl), call.now)
end

function call.record_layout()
  local ours = call.settings
  if call.stored_feed_ttl == ours.feed_ttl and layout[1] == ours.format then return end
  if call.stored_feed_ttl and call.stored_feed_ttl ~= ours.feed_ttl then
    note_last_use(call.stored_feed_ttl)
  end
  if not layout[1] and ours.user_ttl == 0 then
    redis.call('HSET', keys.layout, 'lasting_users', 1)
  end
  redis.call('HSET', keys.layout,
    'format', ours.format, 'partitions', ours.partitions, 'feed_ttl', ours.feed_ttl)
  layout[1], call.stored_feed_ttl = ours.format, ours.feed_ttl
end

-- For any write to a feed. A deletion in an app that was never written does not fix its layout.
function call.record_feed_ttl()
  if call.stored_feed_ttl then
    call.record_layout()
  else
    note_last_use(call.settings.feed_ttl)
  end
end

return call
