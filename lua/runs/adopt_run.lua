#!lua flags=allow-oom
-- Gives the caller's ticket, at the run's old place, to the first orphan. One that has not begun
-- and cannot start elsewhere is ended instead. The caller's own runs are no orphans.
-- Owner:   a session
-- Replies: {ok, run} | {none}
local ending = require 'runs/lib/ending'
local keyring = require 'lib/keyring'
local ledger = require 'runs/lib/ledger'
local turn = require 'lib/turn'

local refusal = keyring.refusal({})
if refusal then return refusal end
if not ledger.header then
  redis.call('ZREM', args.run_keys.schedule, args.run_keys.member)
  return { 'none' }
end

for _, run in ipairs(ledger.unfinished()) do
  if run.ticket == args.token then return { 'ok', ledger.reply(run) } end -- an earlier sending
end
local is_own = {}
for _, token in ipairs(args.own_tokens) do
  is_own[token] = true
end
for _, run in ipairs(ledger.unfinished()) do
  if not turn.is_live(run.ticket) and not is_own[run.ticket] then
    if run.started or run.can_start_elsewhere then
      if run.ticket and run.ticket ~= turn.holder() then turn.leave(run.ticket) end
      run.ticket = args.token
      turn.join(args.token, args.lease_ms, run.place)
      ledger.store(run)
    else
      ending.finish(run, 'interrupted', args.error_if_ended)
    end
    ledger.save()
    turn.wake('status')
    return { 'ok', ledger.reply(run) }
  end
end
return { 'none' }
