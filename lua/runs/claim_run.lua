#!lua flags=allow-oom
-- Takes the session's turn for a run, if no earlier run is unfinished.
-- Owner:   a session
-- Replies: {ok, run, sealed request, now, the session's birth} | {behind_turn}
--          | {behind_run, 1 if there is an orphan}
--          | {lost} if the run has ended, is gone or has another keeper
local frames = require 'runs/lib/frames'
local head = require 'lib/head'
local ledger = require 'runs/lib/ledger'
local turn = require 'lib/turn'

local run = ledger.kept(args.id, args.token)
if not run then return { 'lost' } end
if ledger.unfinished()[1].id ~= run.id then return { 'behind_run', ledger.has_orphan() } end

if run.holder ~= args.token then
  local last_holder = turn.holder()
  if turn.take(args.token, args.lease_ms, args.patience_ms) then return { 'behind_turn' } end
  -- If a turn that is no run came between, the session's newest events may be that one's.
  run.is_undisturbed = not run.started or (run.is_undisturbed and last_holder == run.holder)
  run.holder, run.kept_until = args.token, call.now + args.lease_ms
  if not run.started then
    run.status, run.started, run.first = 'running', call.now, ledger.header.frame + 1
    run.first_holder = args.token
    run.events_before = head.split(redis.call('HGET', keys.head, 'last'))
    frames.add(run, 'start', cjson.encode(run))
  end
  ledger.store(run)
  ledger.save()
  ledger.wake('frames')
end
return { 'ok', ledger.reply(run), ledger.get(run, 'request'), call.now, ledger.header.birth }
