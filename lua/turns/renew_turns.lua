#!lua flags=allow-oom
-- Extends some bare tickets' leases. One that ran out is still good if no one has passed it.
-- Owner:   a partition
-- Replies: {ok}
local turn = require 'lib/turn'

for _, ticket in ipairs(args.tickets) do
  keys.turn, keys.turn_queue = ticket.turn, ticket.turn_queue
  turn.renew(ticket.token, args.lease_ms)
end
return { 'ok' }
