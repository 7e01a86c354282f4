-- A write that spans the app's slot and a partition's. The app's slot holds at most one intent, a
-- list of: its id ("<deadline>:<nonce>"), the partition, the write id, the changes. That list is
-- part of the stored format: a dead writer's intent may wait there through an upgrade.

local intent = {}

local ITEMS_PER_PUSH = 1000 -- unpack fails at 8,000

-- The id and partition of the intent in this slot, or an empty list.
function intent.pending()
  return redis.call('LRANGE', keys.intent, 0, 1)
end

function intent.write(id, partition, write_id, changes)
  local items = { id, partition, write_id, #changes }
  local function add(...)
    for _, item in ipairs({ ... }) do
      items[#items + 1] = item
    end
  end
  for _, change in ipairs(changes) do
    add(change.scope, change.notice, #change.assignments)
    for _, each in ipairs(change.assignments) do
      add(each.key, each.check, each.version, each.record)
    end
    add(#change.removals)
    for _, key in ipairs(change.removals) do
      add(key)
    end
  end
  for i = 1, #items, ITEMS_PER_PUSH do
    redis.call('RPUSH', keys.intent, unpack(items, i, math.min(i + ITEMS_PER_PUSH - 1, #items)))
  end
end

-- The write id and the changes of the intent in this slot.
function intent.read()
  local items, taken = redis.call('LRANGE', keys.intent, 0, -1), 2
  local function text()
    taken = taken + 1
    return items[taken]
  end
  local function list(read_item)
    local found = {}
    for i = 1, tonumber(text()) do
      found[i] = read_item()
    end
    return found
  end
  local function assignment()
    return { key = text(), check = text(), version = text(), record = text() }
  end
  local function change()
    local scope, notice = text(), text()
    return { scope = scope, notice = notice, assignments = list(assignment), removals = list(text) }
  end
  return { write_id = text(), changes = list(change) }
end

function intent.is_overdue(id)
  return call.now > tonumber(string.match(id, '^%d+'))
end

-- In a partition: the reply that refuses to commit intent `id`, or nil. '' means no intent.
function intent.refusal(id)
  if id ~= '' and (intent.is_overdue(id) or redis.call('HEXISTS', keys.verdicts, id) == 1) then
    return { 'late' }
  end
end

-- One field is enough: the next intent cannot be placed until this one has been applied.
function intent.commit(id)
  if id ~= '' then
    redis.call('HSET', keys.verdicts, 'committed', id)
  end
end

return intent
