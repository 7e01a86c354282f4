#!lua flags=allow-oom
-- Gives the caller's ticket, at the run's old place, to the first orphan. One that has not begun
-- is ended instead if it cannot start elsewhere, or if Redis may have forgotten that it began. The
-- caller's own runs are no orphans.
-- Owner:   a session
-- Replies: {ok, run, its last replica or '', 1 if that handed it over}, or {ok, run} for a resend
--          | {none}
local alerts = require 'runs/lib/alerts'
local ending = require 'runs/lib/ending'
local keyring = require 'lib/keyring'
local ledger = require 'runs/lib/ledger'
local rollback = require 'runs/lib/rollback'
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

-- A new primary means an outage, even if the caller has not seen it.
local function is_given_time(run, new_id)
  if not (new_id and run.ticket) then return false end
  if run.noticed_id ~= new_id then
    run.noticed_id, run.noticed_at = new_id, call.now
    ledger.store(run)
  end
  return call.now < run.noticed_at + args.lease_ms
end

turn.allow_for_outage(args.outage_ms, args.lease_ms)
for _, run in ipairs(ledger.unfinished()) do
  if not turn.is_live(run.ticket) and not is_own[run.ticket] then
    local new_id = rollback.unchecked_id(run)
    if is_given_time(run, new_id) then return { 'none' } end
    -- A hand-over takes the ticket away. In format 1 it emptied `keeper`.
    local was_handed_over = (run.ticket or run.keeper or '') == '' and 1 or 0
    local last_replica = run.replica or ''
    run.keeper, run.kept_until = nil, nil
    run.may_be_rolled_back = run.may_be_rolled_back or new_id ~= nil
    if run.started or (run.can_start_elsewhere and not run.may_be_rolled_back) then
      if run.ticket and run.ticket ~= turn.holder() then turn.leave(run.ticket) end
      run.ticket, run.replica = args.token, args.replica
      turn.join(args.token, args.lease_ms, run.place)
      ledger.store(run)
    else
      local error = run.may_be_rolled_back and args.error_if_rolled_back or args.error_if_tied
      ending.finish(run, 'interrupted', error)
    end
    ledger.save()
    turn.wake('status')
    if run.started then alerts.send() end -- for its last replica, which may only be slow
    return { 'ok', ledger.reply(run), last_replica, was_handed_over }
  end
end
return { 'none' }
