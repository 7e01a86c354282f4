-- The hash with a user's memory: a log of numbered items, and for each memory id where it is.
-- docs/stored-format.md lists its fields.
local stamps = require 'memory/lib/stamps'

local log = {}

-- In place of the session of what add_memory added.
log.DIRECT = string.rep('-', 20)

local HEADER_LENGTH = 79
local NO_PLACE = string.rep('-', 60)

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

return log
