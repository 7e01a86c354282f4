-- A partition's runs across its sessions. docs/internals/stored-format.md describes the entries.
--
-- All entries have the score 0, so they sort as text. A run has one under its group, which is its
-- status with a '+' in front while it waits, and one under its session, by which a delete finds it.
local index = {}

local SWEEP_PER_WRITE, FORGET_PER_CALL = 16, 200

local function entry_of(group, member, run)
  return string.format('%s:%013.0f:%s:%s', group, run.accepted, member, run.id)
end

local function under_session(entry)
  return (string.gsub(entry, '^([^:]*:%d*):([^:]*:[^:]*)', '@%2:%1'))
end

local function under_group(entry)
  return (string.gsub(entry, '^@([^:]*:[^:]*):([^:]*:%d*)', '%2:%1'))
end

local function remove(entries)
  if #entries == 0 then return end
  local both = { unpack(entries) }
  for _, entry in ipairs(entries) do
    both[#both + 1] = under_session(entry)
  end
  redis.call('ZREM', keys.run_index, unpack(both))
  redis.call('ZREM', keys.run_expiries, unpack(entries))
end

-- Returns whether more entries may start so.
local function remove_under(prefix)
  local entries = redis.call('ZRANGE', keys.run_index, '[' .. prefix, '(' .. prefix .. '\127',
    'BYLEX', 'LIMIT', 0, FORGET_PER_CALL)
  for i, entry in ipairs(entries) do
    entries[i] = under_group(entry)
  end
  remove(entries)
  return #entries == FORGET_PER_CALL
end

-- One expiry stands for all of a session's waiting runs, as each write may move it.
local function waiting_in(member)
  return '@' .. member .. ':+'
end

-- The index expires with its last run, as no write may ever come to sweep it.
local function fit(limit)
  local due = redis.call('ZRANGE', keys.run_expiries, '-inf', call.digits(call.now), 'BYSCORE',
    'LIMIT', 0, limit or SWEEP_PER_WRITE)
  local entries = {}
  for _, name in ipairs(due) do
    if name:sub(1, 1) ~= '@' then
      entries[#entries + 1] = name
    elseif not remove_under(name) then
      redis.call('ZREM', keys.run_expiries, name)
    end
  end
  remove(entries)
  local last = redis.call('ZRANGE', keys.run_expiries, -1, -1, 'WITHSCORES')[2]
  for _, key in ipairs(last and { keys.run_index, keys.run_expiries } or {}) do
    if last == 'inf' then
      redis.call('PERSIST', key)
    else
      redis.call('PEXPIREAT', key, call.digits(tonumber(last)))
    end
  end
end

-- `moment` is when the session expires, or nil.
function index.keep_waiting(member, moment)
  redis.call('ZADD', keys.run_expiries, moment or '+inf', waiting_in(member))
  fit()
end

function index.end_waiting(member)
  if not remove_under(waiting_in(member)) then
    redis.call('ZREM', keys.run_expiries, waiting_in(member))
  end
  fit()
end

-- Moves a run to its group, until `moment`. For one that waits, that is the session's.
function index.put(member, run, moment)
  local group, earlier = (run.waits and '+' or '') .. run.status, {}
  for _, other in ipairs({ 'queued', run.ended and 'running', run.ended and '+' .. run.status }) do
    if other ~= group then earlier[#earlier + 1] = entry_of(other, member, run) end
  end
  remove(earlier)
  local entry = entry_of(group, member, run)
  redis.call('ZADD', keys.run_index, 0, entry, 0, under_session(entry))
  if run.waits then return index.keep_waiting(member, moment) end
  redis.call('ZADD', keys.run_expiries, call.digits(moment), entry)
  fit()
end

-- For entries whose runs are gone. Where there are some, there may be many that are due.
function index.prune(entries)
  remove(entries)
  fit(1000)
end

local function first_under(prefix)
  return redis.call('ZRANGE', keys.run_index, '[' .. prefix, '(' .. prefix .. '\127',
    'BYLEX', 'LIMIT', 0, 1)[1]
end

function index.has_unfinished(member)
  return first_under('@' .. member .. ':running:') or first_under('@' .. member .. ':queued:')
end

-- Of a user or a session, by what their members start with. Returns whether to call it again.
function index.forget(member_prefix)
  local first = first_under('@' .. member_prefix)
  if not first then return false end
  local member = string.match(first, '^@([^:]*:[^:]*)')
  if remove_under('@' .. member .. ':') then return true end
  index.end_waiting(member)
  return member .. ':' ~= member_prefix
end

return index
