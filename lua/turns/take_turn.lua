#!lua flags=allow-oom
-- Keeps a bare ticket in the session's queue, and gives it the turn once it is first. An earlier
-- run that has lost its ticket is still ahead of it, unless the caller has given up on that one.
-- Owner:   a session
-- Replies: {ok, the head's open_since if it has one}
--          | {waiting, its place, 1 if an orphan is ahead} | {left}
local ledger = require 'runs/lib/ledger'
local turn = require 'lib/turn'

-- The caller was cancelled and has left, while this request was still on its way.
if redis.call('EXISTS', args.leave_receipt) == 1 then return { 'left' } end

turn.allow_for_outage(args.outage_ms, args.lease_ms)
local place = args.place or turn.next_place(ledger.last_place())
turn.join(args.token, args.lease_ms, place)
local orphan = ledger.has_orphan(place)
local may_take = orphan == 0 or args.passes_orphans or turn.holder() == args.token
if not (may_take and turn.take(args.token)) then return { 'waiting', place, orphan } end
return { 'ok', tonumber(redis.call('HGET', keys.head, 'open_since') or '') }
