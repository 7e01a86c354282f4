#!lua flags=allow-oom
-- Extends the leases of some runs' tickets, and the lives of their records.
-- Owner:   a partition
-- Replies: {ok, for each {ok, 1 if it is to be cancelled, a replication id to renew under or ''}
--           or {lost}}
local ledger = require 'runs/lib/ledger'
local rollback = require 'runs/lib/rollback'
local tickets = require 'runs/lib/tickets'
local turn = require 'lib/turn'

local function renew(ticket)
  local run = tickets.open(ticket)
  if not run then return { 'lost' } end
  if run.holder == ticket.token and turn.holder() ~= ticket.token then return { 'lost' } end

  -- Only a request made since the change can tell of all that the old primary confirmed.
  local new_id = rollback.unchecked_id(run)
  if new_id == args.replication_id then
    run.replication_id, new_id = new_id, nil
    ledger.store(run)
  end
  turn.join(ticket.token, args.lease_ms, run.place)
  ledger.save()
  return { 'ok', run.is_cancelled and 1 or 0, new_id or '' }
end

local replies = {}
for i, ticket in ipairs(args.tickets) do
  replies[i] = renew(ticket)
end
return { 'ok', replies }
