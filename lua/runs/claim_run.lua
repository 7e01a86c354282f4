#!lua flags=allow-oom
-- Gives a run the session's turn once its ticket is first, and no earlier run waits to be adopted.
-- Owner:   a session
-- Replies: {ok, run, sealed request, now, the session's birth} | {waiting}
--          | {lost} if the run has ended, is gone or has another ticket
local frames = require 'runs/lib/frames'
local head = require 'lib/head'
local ledger = require 'runs/lib/ledger'
local turn = require 'lib/turn'

local run = ledger.with_ticket(args.id, args.token)
if not run then return { 'lost' } end

if run.holder ~= args.token then
  local last_holder = turn.holder()
  turn.join(args.token, args.lease_ms, run.place)
  if ledger.has_orphan(run.place) == 1 or not turn.take(args.token) then return { 'waiting' } end
  -- If a turn that is no run came between, the session's newest events may be that one's.
  run.is_undisturbed = not run.started or (run.is_undisturbed and last_holder == run.holder)
  run.holder = args.token
  if not run.started then
    run.status, run.started, run.first = 'running', call.now, ledger.header.frame + 1
    run.first_holder = args.token
    run.events_before = head.split(redis.call('HGET', keys.head, 'last'))
    frames.add(run, 'start', cjson.encode(run))
  end
  ledger.store(run)
  ledger.save()
  turn.wake('frames')
end
return { 'ok', ledger.reply(run), ledger.get(run, 'request'), call.now, ledger.header.birth }
