#!lua flags=allow-oom
-- Asks for the session's turn, for a run that has had to wait or has been adopted.
-- Owner:   a session
-- Replies: {ok, run, its claim, sealed request, sealed checkpoint} | {waiting}
--          | {lost} if the run has ended, is gone or has another ticket
local claim = require 'runs/lib/claim'
local ledger = require 'runs/lib/ledger'
local turn = require 'lib/turn'

local run = ledger.with_ticket(args.id, args.token)
if not run then return { 'lost' } end

if run.holder ~= args.token then
  turn.allow_for_outage(args.outage_ms, args.lease_ms)
  turn.join(args.token, args.lease_ms, run.place)
  if not claim.try(run, args.max_attempts) then return { 'waiting' } end
  ledger.store(run)
  ledger.save()
end
local request_body, checkpoint = ledger.get(run, 'request'), ledger.get(run, 'checkpoint') or ''
return { 'ok', ledger.reply(run), claim.reply(), request_body, checkpoint }
