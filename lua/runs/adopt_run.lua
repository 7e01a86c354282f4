#!lua flags=allow-oom
-- Makes the caller the keeper of the first run whose keeper is gone. One that has not begun and
-- cannot start elsewhere is ended instead. Keepers that the caller knows to be alive are not gone.
-- Owner:   a session
-- Replies: {ok, run} | {none}
local ending = require 'runs/lib/ending'
local keyring = require 'lib/keyring'
local ledger = require 'runs/lib/ledger'

local refusal = keyring.refusal({})
if refusal then return refusal end
if not ledger.header then
  redis.call('ZREM', args.where.schedule, args.where.member)
  return { 'none' }
end

for _, run in ipairs(ledger.unfinished()) do
  if run.keeper == args.token then return { 'ok', ledger.reply(run) } end -- an earlier sending
end
local is_alive = {}
for _, token in ipairs(args.alive) do
  is_alive[token] = true
end
for _, run in ipairs(ledger.unfinished()) do
  if run.kept_until <= call.now and not is_alive[run.keeper] then
    if run.started or run.can_start_elsewhere then
      run.keeper, run.kept_until = args.token, call.now + args.lease_ms
      ledger.store(run)
    else
      ending.finish(run, 'interrupted', args.error_if_ended)
    end
    ledger.save()
    ledger.wake('status')
    return { 'ok', ledger.reply(run) }
  end
end
return { 'none' }
