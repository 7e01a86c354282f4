-- Reads the stream that lib/events.lua writes, in slices that do not hold the server for long.

local slices = {}

local SLICE_EVENTS = 500

-- Reads from position `first` towards `last`, as far as one reply should go. Returns the write id
-- before the first event, the id of the final one, and the events.
function slices.read(events_key, session, first, last)
  local step = math.max(1, math.floor(call.SLICE_BYTES / math.max(1, session.largest)))
  local previous, final, payloads, bytes = '', '', {}, 0
  last = math.min(last, session.count, first + SLICE_EVENTS - 1)
  while first <= last and bytes < call.SLICE_BYTES do
    for _, entry in ipairs(redis.call('XRANGE', events_key, first, last, 'COUNT', step)) do
      if #payloads == 0 then
        previous = entry[2][2]
      end
      final = entry[1]
      payloads[#payloads + 1] = entry[2][6]
      bytes = bytes + #entry[2][6]
    end
    first = first + step
  end
  return { previous, final, payloads }
end

-- Whether the session has the event with this id, and so the very history that led to it.
function slices.has(events_key, session, id)
  return id == session.last or #redis.call('XRANGE', events_key, id, id) == 1
end

-- The first position whose event is at or after `time`, even if timestamps are out of order.
function slices.first_since(events_key, session, time)
  local low, high = 1, session.count + 1
  while low < high do
    local middle = math.floor((low + high) / 2)
    if tonumber(redis.call('XRANGE', events_key, middle, middle)[1][2][4]) >= time then
      high = middle
    else
      low = middle + 1
    end
  end
  return low
end

return slices
