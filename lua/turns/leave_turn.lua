#!lua flags=allow-oom
-- Gives up a turn, or waiting for one. Its receipt is named by the token, and ends that token.
-- Owner:   a session
-- Replies: {ok} | {lost} if the caller did not hold the turn
local turn = require 'lib/turn'

return request.conclude(turn.leave(args.token) and 'ok' or 'lost')
