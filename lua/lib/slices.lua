-- Reads the stream that lib/events.lua writes, in slices that do not hold the server for long.

local slices = {}

local SLICE_EVENTS = 500

-- The entries in some ranges of positions, in order, as far as one reply should go.
function slices.read(session, ranges)
  local step = math.max(1, math.floor(call.SLICE_BYTES / math.max(1, session.largest)))
  local entries, bytes = {}, 0
  for _, range in ipairs(ranges) do
    local last = math.min(range.last, range.first + SLICE_EVENTS - #entries - 1)
    for first = range.first, last, step do
      if bytes >= call.SLICE_BYTES then return entries end
      for _, entry in ipairs(redis.call('XRANGE', keys.events, first, last, 'COUNT', step)) do
        entries[#entries + 1], bytes = entry, bytes + #entry[2][6]
      end
    end
  end
  return entries
end

function slices.read_from(session, first)
  return slices.read(session, { { first = first, last = session.count } })
end

-- The entries' events, and the write id before the first of them.
function slices.events(entries)
  local events = {}
  for i, entry in ipairs(entries) do
    events[i] = entry[2][6]
  end
  return events, entries[1] and entries[1][2][2] or ''
end

-- Whether the session has the event with this id, and so the very history that led to it.
function slices.has(session, id)
  return id == session.last or #redis.call('XRANGE', keys.events, id, id) == 1
end

-- The first position whose event is at or after `time`, even if timestamps are out of order.
function slices.first_since(session, time)
  local low, high = 1, session.count + 1
  while low < high do
    local middle = math.floor((low + high) / 2)
    if tonumber(redis.call('XRANGE', keys.events, middle, middle)[1][2][4]) >= time then
      high = middle
    else
      low = middle + 1
    end
  end
  return low
end

return slices
