-- The hash that records a session's runs. docs/internals/stored-format.md lists its fields.
--
-- Runs are numbered in order of acceptance. An unfinished one has a place in the session's queue,
-- and a ticket there while a replica answers for it. Without a live ticket it is an orphan.
local turn = require 'lib/turn'

local ledger = {}

local SWEEP_PER_WRITE = 16

local run_keys

-- Turns to the session of `keys.head` and `args.run_keys`. The call's own is open from the start.
-- `ledger.birth` is false if there is no such session.
function ledger.open()
  run_keys = args.run_keys
  local epoch = redis.call('HGET', keys.head, 'epoch')
  local birth = epoch and string.match(epoch, '^%d+')
  local stored = redis.call('HGET', run_keys.runs, 'header')
  local header = stored and cjson.decode(stored)
  -- An expiry leaves the runs of an earlier session with this id.
  ledger.birth, ledger.header = birth, header and header.birth == birth and header or nil
end

if args.run_keys then ledger.open() end

function ledger.begin()
  if not ledger.header then
    redis.call('UNLINK', run_keys.runs, run_keys.frames)
    -- Frames are numbered from the time, so that an old cursor does not fit a new ledger.
    ledger.header = {
      birth = ledger.birth, oldest = 1, count = 0, queue = '',
      origin = call.now, frame = call.now, bytes = 0, oldest_framed = 1,
    }
  end
end

-- A run's record as JSON and its sealed ending, as a reply gives them.
function ledger.reply(run)
  if run.waits then -- as they were at its end
    run.waits = (require('runs/lib/waiting').find(run.id) or {}).waits
  end
  return { cjson.encode(run), ledger.get(run, 'error') or '' }
end

function ledger.get(run, part)
  return redis.call('HGET', run_keys.runs, string.format('%d:%s', run.number, part))
end

function ledger.put(run, part, value)
  local field = string.format('%d:%s', run.number, part)
  if value then
    redis.call('HSET', run_keys.runs, field, value)
  else
    redis.call('HDEL', run_keys.runs, field)
  end
end

local function read(number)
  local record = ledger.get({ number = number }, 'record')
  local run = record and cjson.decode(record) or nil
  -- Format 1 stored no places. Its runs go ahead of all others, in their order.
  if run then run.place = run.place or number end
  return run
end

function ledger.by_number(number)
  local run = ledger.header and read(number)
  local is_forgotten = run and run.ended and run.ended + ledger.header.run_ttl <= call.now
  return not is_forgotten and run or nil
end

-- `name` is 'id:' and a run's id, or 'key:' and the digest of an idempotency key.
function ledger.find(name)
  local number = redis.call('HGET', run_keys.runs, name)
  return number and ledger.by_number(tonumber(number)) or nil
end

-- The reply for a run by its id, or nil. One that waits for an answer is not forgotten.
function ledger.reply_for(id)
  local run = ledger.find('id:' .. id)
  if run then return ledger.reply(run) end
  local waits, sealed_ending = require('runs/lib/waiting').find(id)
  return waits and { cjson.encode(waits), sealed_ending }
end

-- The run, if this token is still its ticket.
function ledger.with_ticket(id, token)
  local run = ledger.find('id:' .. id)
  return run and not run.ended and run.ticket == token and run or nil
end

function ledger.unfinished()
  local runs = {}
  for number in string.gmatch(ledger.header and ledger.header.queue or '', '%d+') do
    runs[#runs + 1] = read(tonumber(number))
  end
  return runs
end

function ledger.last_place()
  local runs = ledger.unfinished()
  return runs[1] and runs[#runs].place
end

-- 1 if there is an orphan, or one ahead of a given place. Whoever hears of it should adopt it.
function ledger.has_orphan(ahead_of)
  for _, run in ipairs(ledger.unfinished()) do
    if run.place < (ahead_of or math.huge) and not turn.is_live(run.ticket) then return 1 end
  end
  return 0
end

function ledger.store(run)
  ledger.put(run, 'record', cjson.encode(run))
end

function ledger.free_key(run)
  local field = 'key:' .. run.key
  if run.key ~= '' and tonumber(redis.call('HGET', run_keys.runs, field) or 0) == run.number then
    redis.call('HDEL', run_keys.runs, field)
  end
end

local function sweep()
  local current = ledger.header
  for _ = 1, SWEEP_PER_WRITE do
    if current.oldest > current.count or ledger.by_number(current.oldest) then return end
    local run = read(current.oldest)
    ledger.free_key(run)
    ledger.put(run, 'record', nil)
    ledger.put(run, 'error', nil)
    redis.call('HDEL', run_keys.runs, 'id:' .. run.id)
    current.oldest = current.oldest + 1
  end
end

function ledger.store_header()
  redis.call('HSET', run_keys.runs, 'header', cjson.encode(ledger.header))
end

-- Ends every write that changes a run's status or ticket. It restarts the lifetimes, updates the
-- partition's index, and tells its schedule when this session next needs a look.
function ledger.save()
  local due, queue, runs = nil, {}, ledger.unfinished()
  for _, run in ipairs(runs) do
    if not run.ended then
      due = math.min(due or math.huge, turn.lease_end(run.ticket))
      queue[#queue + 1] = call.digits(run.number)
    end
  end
  ledger.header.queue = table.concat(queue, ' ')
  sweep()
  ledger.store_header()
  local expires = math.max(due or 0, call.now) + ledger.header.run_ttl
  redis.call('PEXPIREAT', run_keys.runs, call.digits(expires))
  local frames_expire = due and expires or math.min(expires, call.now + ledger.header.stream_ttl)
  redis.call('PEXPIREAT', run_keys.frames, call.digits(frames_expire))
  require('lib/attachments').note(run_keys.user_index, run_keys.member, expires)
  for _, run in ipairs(runs) do
    if not run.waits then
      require('runs/lib/index').put(run_keys.member, run, run.forgotten_at or expires)
    end
  end
  if due then
    redis.call('ZADD', run_keys.schedule, call.digits(due), run_keys.member)
  else
    redis.call('ZREM', run_keys.schedule, run_keys.member)
  end
end

return ledger
