#!lua flags=allow-oom
-- Extends a lease. One that ran out is still good if no one took the turn meanwhile.
-- Owner:   a session
-- Replies: {ok} | {lost}
local turn = require 'lib/turn'

if turn.holder() ~= args.token then return { 'lost' } end
turn.extend(args.token, args.lease_ms)
return { 'ok' }
