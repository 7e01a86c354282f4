#!lua flags=allow-oom
-- Ends a keeper's lease at once, so that another replica can adopt the run. The turn is left to
-- lapse rather than freed: whoever takes it next must make the old holder's Sessions stale.
-- Owner:   a session
-- Replies: {ok} | {lost}
local ledger = require 'runs/lib/ledger'
local turn = require 'lib/turn'

local run = ledger.kept(args.id, args.token)
if not run then
  -- The session may have been deleted under the run, which leaves its turn held.
  if not ledger.find('id:' .. args.id) then turn.leave(args.token) end
  return { 'lost' }
end
if turn.holder() == args.token then
  turn.extend(args.token, 0)
else
  turn.leave(args.token)
end
run.keeper, run.kept_until = '', 0
ledger.store(run)
ledger.save()
ledger.wake('status')
return { 'ok' }
