#!lua flags=allow-oom
-- Takes a run's ticket away, so that another replica can adopt it at once. The turn is left to
-- lapse rather than freed: whoever takes it next must make the old holder's Sessions stale.
-- Owner:   a session
-- Replies: {ok} | {lost}
local alerts = require 'runs/lib/alerts'
local ledger = require 'runs/lib/ledger'
local rollback = require 'runs/lib/rollback'
local turn = require 'lib/turn'

local run = ledger.with_ticket(args.id, args.token)
-- Deleting a session leaves the tickets of its runs.
if turn.holder() == args.token and ledger.find('id:' .. args.id) then
  turn.end_lease()
else
  turn.leave(args.token)
end
if run then
  -- The caller knows what it has written, which the next replica cannot.
  if not rollback.is_proven(run, args.confirmed) then
    run.replication_id = rollback.replication_id()
  end
  run.ticket = nil
  ledger.store(run)
  ledger.save()
  alerts.send()
end
turn.wake('status')
return { run and 'ok' or 'lost' }
