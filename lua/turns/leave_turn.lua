#!lua flags=allow-oom
-- Ends a bare ticket. Its receipt is named by the token, so that the token cannot join again.
-- Owner:   a session
-- Replies: {ok} | {lost} if the ticket did not hold the turn
local turn = require 'lib/turn'

local reply = request.conclude(turn.leave(args.token) and 'ok' or 'lost')
if turn.first() then turn.wake('status') end
return reply
