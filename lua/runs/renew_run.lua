#!lua flags=allow-oom
-- Extends the lease of a run's ticket, and the life of its record.
-- Owner:   a session
-- Replies: {ok, 1 if the run is to be cancelled, a replication id to renew under or ''} | {lost}
local ledger = require 'runs/lib/ledger'
local rollback = require 'runs/lib/rollback'
local turn = require 'lib/turn'

local run = ledger.with_ticket(args.id, args.token)
if not run or rollback.is_proven(run, args.confirmed) then return { 'lost' } end
if run.holder == args.token and turn.holder() ~= args.token then return { 'lost' } end

-- Only a request made since the change can tell of all that the old primary confirmed.
local new_id = rollback.unchecked_id(run)
if new_id == args.replication_id then
  run.replication_id, new_id = new_id, nil
  ledger.store(run)
end
turn.join(args.token, args.lease_ms, run.place)
ledger.save()
return { 'ok', run.is_cancelled and 1 or 0, new_id or '' }
