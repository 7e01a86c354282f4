#!lua
-- Adds frames to some runs whose tickets hold their turns. Those of an earlier sending are passed
-- over. A checkpoint comes among them, to keep its order, but is for the run's record.
-- Owner:   a partition
-- Replies: {ok, for each {ok, 1 if the run is to be cancelled} | {lost}
--           | {behind} if a failover has lost some of the partial frames before these}
local frames = require 'runs/lib/frames'
local ledger = require 'runs/lib/ledger'
local tickets = require 'runs/lib/tickets'
local turn = require 'lib/turn'

local function add(batch)
  local run = tickets.open(batch.ticket)
  if not run or turn.holder() ~= batch.ticket.token then return { 'lost' } end
  if run.written < batch.written then return { 'behind' } end

  for i = run.written - batch.written + 1, #batch.frames do
    local frame = batch.frames[i]
    if frame.kind == 'checkpoint' then
      ledger.put(run, 'checkpoint', frame.body)
    else
      frames.add(run, frame.kind, frame.body)
    end
    run.written = run.written + 1
    run.last_event = frame.stored_event ~= '' and frame.stored_event or run.last_event
  end
  run.invocation_id = batch.invocation_id or run.invocation_id
  frames.trim_to_size()
  ledger.store(run)
  ledger.store_header()
  turn.wake('frames')
  return { 'ok', run.is_cancelled and 1 or 0 }
end

local replies = {}
for i, batch in ipairs(args.batches) do
  replies[i] = add(batch)
end
return { 'ok', replies }
