-- The hash with a user's memory: a log of numbered items, and for each memory id where it is.
-- docs/internals/stored-format.md lists its fields.
local stamps = require 'memory/lib/stamps'

local log = {}

-- In place of the session of what add_memory added.
log.DIRECT = string.rep('-', 20)

local HEADER_LENGTH = 79
local NO_PLACE = string.rep('-', 60)
local FEWEST_UNSWEPT, SWEPT_AT_ONCE = 32, 600

-- `place` is the digests of a memory id, a session and an invocation. Returns the item's number.
function log.add(kind, place, body)
  local count = tonumber(redis.call('HGET', keys.memory, 'count') or 0)
  local number = call.digits(count + 1)
  local stamp = stamps.after(count, args.write_id)
  redis.call('HSET', keys.memory, 'count', number, number, stamp .. kind .. place .. body)
  return number
end

-- If `state` is an item's number, drops its content, and tells the processes that have indexed it.
function log.erase(state, kind)
  if state and string.match(state, '^%d+$') then
    local item = redis.call('HGET', keys.memory, state)
    redis.call('HSET', keys.memory, state, string.sub(item, 1, stamps.LENGTH) .. kind
      .. string.sub(item, stamps.LENGTH + 2, HEADER_LENGTH))
    log.add('x', NO_PLACE, state)
    log.has_waste = true
  end
end

-- For each session that has this id, its state: an item's number, or 'r' and the digest of the
-- rewind that undid it. It is nil for an id that was deleted.
function log.states(id)
  local stored = redis.call('HGET', keys.memory, 'id:' .. id)
  return stored ~= 'deleted' and cjson.decode(stored or '{}') or nil
end

function log.set_states(id, states)
  redis.call('HSET', keys.memory, 'id:' .. id, states and cjson.encode(states) or 'deleted')
end

local function kind_of(item)
  return string.sub(item, stamps.LENGTH + 1, stamps.LENGTH + 1)
end

-- A deleted item marks its id, and an event's also its place among the invocations.
local function marks_nothing(item)
  local id = string.sub(item, stamps.LENGTH + 2, stamps.LENGTH + 21)
  return kind_of(item) == 'r' or string.sub(item, -#log.DIRECT) == log.DIRECT and log.states(id)
end

-- Removes old erasures, and what they left of their items. A process that has not read so far must
-- index the log anew, so the larger the memory, the more is left unswept.
function log.sweep()
  local found = redis.call('HMGET', keys.memory, 'count', 'swept', 'removed')
  local count, swept, removed = tonumber(found[1]), tonumber(found[2] or 0), tonumber(found[3] or 0)
  local unswept = math.max(FEWEST_UNSWEPT, math.floor((count - removed) / 4))
  local last, bytes = math.min(count - unswept, swept + SWEPT_AT_ONCE), 0
  if last <= swept then return end
  while swept < last and bytes < call.SLICE_BYTES do
    swept = swept + 1
    local item = redis.call('HGET', keys.memory, call.digits(swept))
    bytes = bytes + #item
    if kind_of(item) == 'x' then
      local erased = string.sub(item, HEADER_LENGTH + 1)
      removed = removed + redis.call('HDEL', keys.memory, call.digits(swept),
        marks_nothing(redis.call('HGET', keys.memory, erased) or '') and erased or '')
    end
  end
  call.record_layout()
  redis.call('HSET', keys.memory, 'swept', call.digits(swept), 'removed', call.digits(removed))
end

return log
