#!lua flags=allow-oom
-- Takes a session's turn if it is free and the caller is first in the queue; else keeps it queued.
-- Owner:   a session
-- Replies: {ok} | {waiting, number of waiters ahead} | {left}
local turn = require 'lib/turn'

-- The caller was cancelled and has left, while this request was still on its way.
if redis.call('EXISTS', args.leave_receipt) == 1 then return { 'left' } end

local ahead = turn.take(args.token, args.lease_ms, args.patience_ms)
return ahead and { 'waiting', ahead } or { 'ok' }
