-- Redis cannot roll back, so whatever could stop a write halfway is ruled out before it starts.

local guard = {}

local function forbidden()
  -- The commands that a script may reach after its first write, and the arguments each needs.
  local commands = {
    EXISTS = 1, HDEL = 2, HGETALL = 1, HSET = 3, PERSIST = 1, PEXPIREAT = 2, RENAME = 2,
    UNLINK = 1, XADD = 4, XLEN = 1, XRANGE = 3, XREVRANGE = 3, XTRIM = 3, ZADD = 3, ZCARD = 1,
    ZRANGE = 3, ZREM = 2,
  }
  local filler = { keys.layout, keys.layout, keys.layout, keys.layout }
  for command, arity in pairs(commands) do
    if not redis.acl_check_cmd(command, unpack(filler, 1, arity)) then
      return { 'forbidden', command }
    end
  end
end

local function wrong_type(key, expected)
  local found = key and redis.call('TYPE', key).ok or 'none'
  if found ~= expected and found ~= 'none' then
    return { 'wrong_type', key }
  end
end

guard.wrong_type = wrong_type

local function wrong_among(expected, ...)
  for i = 1, select('#', ...) do
    local refusal = wrong_type(keys[select(i, ...)], expected)
    if refusal then return refusal end
  end
end

-- Of the keys that the script has. An append that changes no state is the commonest write, and
-- needs only the indexes.
local function wrong_types(write)
  local refusal = wrong_among('zset',
    'user_by_time', 'user_by_expiry', 'partition_by_time', 'partition_by_expiry')
  if refusal or (write.changes and #write.changes == 0) then return refusal end
  return wrong_among('hash', 'session_state', 'user_state', 'app_state')
    or wrong_among('stream', 'user_feed', 'app_feed', 'pointers')
end

-- Runs before every script. Returns the reply to give in place of running it, if there is one.
-- `skips` has the names in the SKIPS of the call's Python class.
function guard.opening(skips)
  if not WRITES then return not skips.layout and call.disagreement() end
  local refusal = request.refusal()
  if refusal then return refusal end
  if request.earlier_reply then return not skips.receipt and request.earlier_reply end
  return (not skips.layout and call.disagreement())
    or (not skips.rights and call.settings.check_rights and forbidden())
    or (not skips.types and wrong_types(args))
end

-- Whether a fence stops the write. A token requires the turn; '~' before it also allows a free one.
function guard.lost_turn(fence)
  if fence == '' then return false end
  local holder, token = redis.call('HGET', keys.turn, 'holder'), string.match(fence, '%d+')
  return holder ~= token and (holder ~= false or fence == token)
end

-- The reply that refuses a write made for a session which has since been deleted, or nil.
-- A write to another session that exists is for that one: a task may serve several.
function guard.erased(origins)
  for _, origin in ipairs(origins) do
    local birth = string.match(redis.call('HGET', origin.head, 'epoch') or '', '^%d+')
    local is_for_another = keys.head and keys.head ~= origin.head
    if birth ~= origin.birth and not (is_for_another and redis.call('EXISTS', keys.head) == 1) then
      return { 'erased' }
    end
  end
end

return guard
