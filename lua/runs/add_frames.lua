#!lua
-- Adds frames to a run whose ticket holds the turn. Those of an earlier sending are passed over.
-- A checkpoint comes among them, to keep its order, but is for the run's record.
-- Owner:   a session
-- Replies: {ok, 1 if the run is to be cancelled} | {lost}
--          | {behind} if a failover has lost some of the partial frames before these
local frames = require 'runs/lib/frames'
local ledger = require 'runs/lib/ledger'
local rollback = require 'runs/lib/rollback'
local turn = require 'lib/turn'

local run = ledger.with_ticket(args.id, args.token)
if not run or rollback.is_proven(run, args.confirmed) or guard.lost_turn(args.token) then
  return { 'lost' }
end
if run.written < args.written then return { 'behind' } end

for i = run.written - args.written + 1, #args.frames do
  local frame = args.frames[i]
  if frame.kind == 'checkpoint' then
    ledger.put(run, 'checkpoint', frame.body)
  else
    frames.add(run, frame.kind, frame.body)
  end
  run.written = run.written + 1
  run.last_event = frame.stored_event ~= '' and frame.stored_event or run.last_event
end
run.invocation_id = args.invocation_id or run.invocation_id
frames.trim_to_size()
ledger.store(run)
ledger.store_header()
turn.wake('frames')
return { 'ok', run.is_cancelled and 1 or 0 }
