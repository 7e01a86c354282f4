#!lua flags=allow-oom
-- Extends a bare ticket's lease. One that ran out is still good if no one has passed it meanwhile.
-- Owner:   a session
-- Replies: {ok} | {lost}
local turn = require 'lib/turn'

return { turn.renew(args.token, args.lease_ms) and 'ok' or 'lost' }
