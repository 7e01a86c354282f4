#!lua flags=allow-oom
-- Gives a run the session's turn once its ticket is first, and no earlier run waits to be adopted.
-- Owner:   a session
-- Replies: {ok, run, sealed request, sealed checkpoint, now, the session's birth} | {waiting}
--          | {lost} if the run has ended, is gone or has another ticket
local frames = require 'runs/lib/frames'
local head = require 'lib/head'
local ledger = require 'runs/lib/ledger'
local rollback = require 'runs/lib/rollback'
local turn = require 'lib/turn'

local run = ledger.with_ticket(args.id, args.token)
if not run then return { 'lost' } end

if run.holder ~= args.token then
  local last_holder = turn.holder()
  turn.allow_for_outage(args.outage_ms, args.lease_ms)
  turn.join(args.token, args.lease_ms, run.place)
  if ledger.has_orphan(run.place) == 1 or not turn.take(args.token) then return { 'waiting' } end
  -- If a turn that is no run came between, the session's newest events may be that one's.
  run.is_undisturbed = not run.started or (run.is_undisturbed and last_holder == run.holder)
  run.holder, run.replication_id = args.token, rollback.replication_id()
  local open_since = tonumber(redis.call('HGET', keys.head, 'open_since') or '')
  if run.started then
    -- Counted before the replica reads anything, in case that is what kills it.
    run.claims = (run.claims or run.attempt) + 1
    run.attempt = math.min(run.claims, args.max_attempts)
  else
    run.earlier_open_since = open_since
    run.status, run.started, run.first = 'running', call.now, ledger.header.frame + 1
    run.events_before = head.event_count()
    frames.add(run, 'start', cjson.encode(run))
  end
  -- Until the run says otherwise, the events from there on may have a call with no response.
  redis.call('HSET', keys.head, 'open_since', open_since or run.events_before)
  ledger.store(run)
  ledger.save()
  turn.wake('frames')
end
local request_body, checkpoint = ledger.get(run, 'request'), ledger.get(run, 'checkpoint') or ''
return { 'ok', ledger.reply(run), request_body, checkpoint, call.now, ledger.header.birth }
