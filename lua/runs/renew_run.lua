#!lua flags=allow-oom
-- Extends the lease of a run's ticket, and the life of its record.
-- Owner:   a session
-- Replies: {ok, 1 if the run is to be cancelled} | {lost}
local ledger = require 'runs/lib/ledger'
local turn = require 'lib/turn'

local run = ledger.with_ticket(args.id, args.token)
if not run or (run.holder == args.token and turn.holder() ~= args.token) then return { 'lost' } end
turn.join(args.token, args.lease_ms, run.place)
ledger.save()
return { 'ok', run.is_cancelled and 1 or 0 }
