#!lua flags=allow-oom
-- Extends a keeper's lease on a run, and on the turn if it has taken that.
-- Owner:   a session
-- Replies: {ok, 1 if the run is to be cancelled} | {lost}
local ledger = require 'runs/lib/ledger'
local turn = require 'lib/turn'

local run = ledger.kept(args.id, args.token)
if not run then return { 'lost' } end
if run.holder == args.token then
  if turn.holder() ~= args.token then return { 'lost' } end
  turn.extend(args.token, args.lease_ms)
end
run.kept_until = call.now + args.lease_ms
ledger.store(run)
ledger.save()
return { 'ok', run.is_cancelled and 1 or 0 }
