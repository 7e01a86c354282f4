-- A session's head: its revision, its lifetime, and enough to tell that the rest is whole.
local head = {}

-- Moving a slot shifts each key's expiry slightly. A session this near its end is not damaged.
local EXPIRY_SLACK_MS = 100

local function is_expiring(session_keys)
  for _, name in ipairs({ 'head', 'session_state', 'events', 'digests' }) do
    local left = redis.call('PTTL', session_keys[name])
    if left >= 0 and left < EXPIRY_SLACK_MS then
      return true
    end
  end
  return false
end

-- An event's id is "<position>-<write id>".
function head.split(event_id)
  local position, write_id = string.match(event_id, '^(%d+)-(%d+)$')
  return tonumber(position), write_id
end

-- Of the call's own session, which must exist.
function head.event_count()
  return (head.split(redis.call('HGET', keys.head, 'last')))
end

function head.new(write_id, time)
  return {
    epoch = write_id, last = '0-' .. write_id, count = 0, time = time, newest = '', largest = 0,
    ttl = 'default', imported = '0',
  }
end

-- Until a restore ends, the digests and the events count for nothing.
local function count_hashes(session_keys, is_archived)
  if is_archived then return redis.call('EXISTS', session_keys.session_state) end
  return redis.call('EXISTS', session_keys.session_state, session_keys.digests)
end

-- Returns the head, or nil and 'missing' or 'damaged'. `archived` names the copy in SQL, if the
-- events are there.
function head.open(session_keys)
  local found = redis.call('HMGET', session_keys.head,
    'epoch', 'last', 'time', 'newest', 'largest', 'hashes', 'ttl', 'expires', 'imported',
    'archived')
  local hashes = count_hashes(session_keys, found[10])
  local count = found[10] and head.split(found[2]) or redis.call('XLEN', session_keys.events)
  if not found[1] and hashes + count == 0 then
    return nil, 'missing'
  end
  if not found[1] or hashes ~= tonumber(found[6]) or count ~= head.split(found[2]) then
    return nil, is_expiring(session_keys) and 'missing' or 'damaged'
  end
  return {
    epoch = found[1], last = found[2], count = count, time = found[3], newest = found[4],
    largest = tonumber(found[5]), ttl = found[7], lasting = found[8] == '0', imported = found[9],
    archived = found[10] or nil,
  }
end

function head.write(session_keys, session, expires)
  redis.call('HSET', session_keys.head,
    'epoch', session.epoch, 'last', session.last, 'time', session.time, 'newest', session.newest,
    'largest', session.largest,
    'hashes', count_hashes(session_keys, session.archived),
    'ttl', session.ttl, 'expires', expires or '0', 'imported', session.imported)
end

return head
