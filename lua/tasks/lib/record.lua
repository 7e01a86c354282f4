-- The hash that records a session's A2A tasks. docs/internals/stored-format.md lists its fields.
--
-- A task is a list of turns, one for each of its runs. What was said is in the session's events.
local head = require 'lib/head'

local record = {}

local WAITING = { input_required = true, auth_required = true }

function record.read(id)
  local stored = redis.call('HGET', keys.tasks, id)
  return stored and cjson.decode(stored) or nil
end

function record.store(id, task)
  task.waits = task.waits and next(task.waits) and task.waits or nil
  redis.call('HSET', keys.tasks, id, cjson.encode(task))
end

-- Whether it has stopped for an answer, and none is on its way.
function record.is_waiting(task)
  for _, turn in ipairs(task.turns) do
    if not turn.outcome then return false end
  end
  return WAITING[task.turns[#task.turns].outcome] or false
end

-- The reply that refuses a message for its task, or nil. Each call is answered once.
function record.refusal(message)
  local task = record.read(message.task_id)
  if not task then return nil end
  for _, turn in ipairs(task.turns) do
    if message.id and turn.message_id == message.id then return { 'task_refuses' } end
  end
  local last = task.turns[#task.turns].outcome
  local is_open = #message.answers > 0 and (not last or WAITING[last]) or record.is_waiting(task)
  for _, answer in ipairs(message.answers) do
    is_open = is_open and (task.waits or {})[answer]
  end
  return not is_open and { 'task_refuses' } or nil
end

-- The turn takes its answers out of `waits`. Text takes them all, as the task then waits no longer.
function record.add_turn(run, message, member)
  local task, taken = record.read(message.task_id) or { turns = {} }, {}
  for _, answer in ipairs(task.waits and message.answers or {}) do
    task.waits[answer], taken[#taken + 1] = nil, answer
  end
  if #message.answers == 0 then
    for waiting in pairs(task.waits or {}) do
      taken[#taken + 1] = waiting
    end
    task.waits = nil
  end
  run.task = message.task_id
  task.turns[#task.turns + 1] = {
    run_id = run.id, message_id = message.id, time = call.now, answers = taken[1] and taken,
  }
  record.store(run.task, task)
  redis.call('HSET', keys.tasks, 'member', member)
  local expires = redis.call('HGET', keys.head, 'expires')
  if expires ~= '0' then redis.call('PEXPIREAT', keys.tasks, expires) end
end

-- For a task that is cancelled, as nobody may answer its calls any more.
function record.stop_waiting(task)
  local member = redis.call('HGET', keys.tasks, 'member')
  for digest in pairs(task.waits or {}) do
    require('runs/lib/waiting').settle(member, { digest })
  end
end

local function change_turn(run, change)
  local task = record.read(run.task)
  for index, turn in ipairs(task and task.turns or {}) do
    if turn.run_id == run.id then
      turn.time = call.now
      change(task, turn, index)
      return record.store(run.task, task)
    end
  end
end

function record.begin_turn(run)
  change_turn(run, function(_, turn) turn.events_before = run.events_before end)
end

local function add_waits(task, digests)
  task.waits = task.waits or {}
  for _, digest in ipairs(digests or {}) do
    task.waits[digest] = true
  end
end

-- `result` says how the agent has left the task, if its run has succeeded or was cancelled.
function record.end_turn(run, result, has_left_no_trace)
  change_turn(run, function(task, turn, index)
    local taken = turn.answers
    if has_left_no_trace and not turn.message_id then
      add_waits(task, taken)
      return table.remove(task.turns, index)
    end
    turn.answers, turn.events_after = nil, run.started and head.event_count()
    if run.status == 'cancelled' or (run.is_cancelled and result and WAITING[result.outcome]) then
      turn.outcome = 'canceled'
      add_waits(task, taken) -- so that a later answer finds the task, and is refused
    else
      turn.outcome, turn.has_run_failed = result and result.outcome or 'failed', not result or nil
      if index < #task.turns then return end
      task.waits = nil
    end
    add_waits(task, result and result.waits)
    if turn.outcome == 'canceled' then
      run.waits = nil
      record.stop_waiting(task)
    end
  end)
end

return record
