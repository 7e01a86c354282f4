#!lua flags=allow-oom
-- Ends a bare ticket. Its receipt is named by the token, so that the token cannot join again.
-- Owner:   a session
-- Replies: {ok} | {lost} if the ticket did not hold the turn
local turn = require 'lib/turn'

if redis.call('HGET', keys.turn, 'call') == args.token then
  redis.call('HDEL', keys.turn, 'call')
end
local was_held = turn.leave(args.token)
if was_held and args.has_closed_calls then redis.call('HDEL', keys.head, 'open_since') end
local reply = request.conclude(was_held and 'ok' or 'lost')
if turn.first() then turn.wake('status') end
return reply
