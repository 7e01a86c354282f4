-- Gives a run the session's turn once its ticket is first, and no earlier run waits to be adopted.
local frames = require 'runs/lib/frames'
local head = require 'lib/head'
local ledger = require 'runs/lib/ledger'
local rollback = require 'runs/lib/rollback'
local turn = require 'lib/turn'

local claim = {}

-- Returns whether the run has the turn now. The caller then stores it, and saves the ledger.
function claim.try(run, max_attempts)
  local last_holder = turn.holder()
  if ledger.has_orphan(run.place) == 1 or not turn.take(run.ticket) then return false end
  -- If a turn that is no run came between, the session's newest events may be that one's.
  run.is_undisturbed = not run.started or (run.is_undisturbed and last_holder == run.holder)
  if run.holder then frames.close_for_holder(run) end
  run.holder, run.replication_id = run.ticket, rollback.replication_id()
  local open_since = tonumber(redis.call('HGET', keys.head, 'open_since') or '')
  if run.started then
    -- Counted before the replica reads anything, in case that is what kills it.
    run.claims = (run.claims or run.attempt) + 1
    run.attempt = math.min(run.claims, max_attempts)
  else
    run.earlier_open_since = open_since
    run.status, run.started, run.first = 'running', call.now, ledger.header.frame + 1
    run.events_before = head.event_count()
    if run.task then require('tasks/lib/record').begin_turn(run) end
    frames.add(run, 'start', cjson.encode(run))
  end
  -- Until the run says otherwise, the events from there on may have a call with no response.
  redis.call('HSET', keys.head, 'open_since', open_since or run.events_before)
  turn.wake('frames')
  return true
end

-- What a holder needs beside the run: now, the session's birth, and the number of the last frame.
function claim.reply()
  return { call.now, ledger.header.birth, ledger.header.frame }
end

return claim
