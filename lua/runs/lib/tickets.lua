-- For a script that acts for the runs of many sessions.
local ledger = require 'runs/lib/ledger'
local rollback = require 'runs/lib/rollback'

local tickets = {}

-- Turns `keys` and the ledger to a ticket's session. Returns its run, unless that is lost to it.
function tickets.open(ticket)
  keys.head, keys.turn, keys.turn_queue = ticket.head, ticket.turn, ticket.turn_queue
  args.run_keys = ticket.run_keys
  ledger.open()
  local run = ledger.with_ticket(ticket.id, ticket.token)
  return run and not rollback.is_proven(run, ticket.confirmed) and run or nil
end

return tickets
