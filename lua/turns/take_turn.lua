#!lua flags=allow-oom
-- Keeps a bare ticket in the session's queue, and gives it the turn once it is first.
-- With `run_keys` it also waits for earlier runs that have lost their ticket, and so their replica.
-- Owner:   a session
-- Replies: {ok} | {waiting, its place} | {left}
local turn = require 'lib/turn'

-- The caller was cancelled and has left, while this request was still on its way.
if redis.call('EXISTS', args.leave_receipt) == 1 then return { 'left' } end

local ledger = args.run_keys and require 'runs/lib/ledger'
local place = args.place or turn.next_place(ledger and ledger.last_place())
turn.join(args.token, args.lease_ms, place)
local is_behind_orphan = ledger and turn.holder() ~= args.token and ledger.has_orphan(place) == 1
return not is_behind_orphan and turn.take(args.token) and { 'ok' } or { 'waiting', place }
