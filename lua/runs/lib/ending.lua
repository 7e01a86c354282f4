-- How runs end. A run ends once, and frees the turn in the same step.
local frames = require 'runs/lib/frames'
local head = require 'lib/head'
local ledger = require 'runs/lib/ledger'
local turn = require 'lib/turn'

local ending = {}

local function has_left_no_trace(run)
  if run.status == 'succeeded' or run.may_be_rolled_back then return false end
  return not run.started or run.events_before == head.event_count()
end

function ending.finish(run, status, sealed_error, task_result)
  run.status, run.ended = status, call.now
  if run.ticket then turn.leave(run.ticket) end
  if has_left_no_trace(run) then ledger.free_key(run) end
  if run.task then
    require('tasks/lib/record').end_turn(run, task_result, has_left_no_trace(run))
  end
  ledger.put(run, 'request', nil)
  ledger.put(run, 'checkpoint', nil)
  ledger.put(run, 'error', sealed_error ~= '' and sealed_error or nil)
  if run.started then
    run.last = ledger.header.frame + 1
    frames.add(run, 'end', cjson.encode(run), sealed_error)
    frames.trim_to_age()
  end
  ledger.store(run)
end

-- A run under way is only asked to stop: its replica must first close its open tool calls.
function ending.cancel(run)
  if run.started then
    run.is_cancelled = true
    ledger.store(run)
    require('runs/lib/alerts').send()
  else
    ending.finish(run, 'cancelled', '')
  end
end

return ending
