#!lua flags=allow-oom
-- Keeps a bare ticket in the session's queue, and gives it the turn once it is first. An earlier
-- run that has lost its ticket is still ahead of it, unless the caller has given up on that one.
-- A live call takes the place of the session's earlier one, and an update of state waits for none.
-- Owner:   a session
-- Replies: {ok, the head's open_since if it has one}
--          | {waiting, its place, 1 if an orphan is ahead} | {left}
--          | {replaced} for a live call that has lost its ticket | {in_call} for an update
local ledger = require 'runs/lib/ledger'
local turn = require 'lib/turn'

-- The caller was cancelled and has left, while this request was still on its way.
if redis.call('EXISTS', args.leave_receipt) == 1 then return { 'left' } end

turn.allow_for_outage(args.outage_ms, args.lease_ms)
local place = args.place or turn.next_place(ledger.last_place())
local has_ticket = redis.call('HEXISTS', keys.turn, args.token) == 1 or turn.holder() == args.token
local live_call = not has_ticket and redis.call('HGET', keys.turn, 'call')
if args.purpose == 'update' and live_call and turn.is_live(live_call) then return { 'in_call' } end
if args.purpose == 'call' and not has_ticket then
  if args.has_asked then return { 'replaced' } end
  if live_call and turn.holder() == live_call then
    turn.end_lease()
    place = 0 -- ahead of all who wait
  elseif live_call then
    turn.leave(live_call)
  end
  redis.call('HSET', keys.turn, 'call', args.token)
  if live_call then turn.wake('status') end
end
turn.join(args.token, args.lease_ms, place)
local orphan = ledger.has_orphan(place)
local may_take = orphan == 0 or args.passes_orphans or turn.holder() == args.token
if not (may_take and turn.take(args.token)) then return { 'waiting', place, orphan } end
local open_since = tonumber(redis.call('HGET', keys.head, 'open_since') or '')
-- A call can be cut off in a tool at any moment. The next turn then closes that tool's call.
if args.purpose == 'call' and not open_since and ledger.birth then
  redis.call('HSET', keys.head, 'open_since', require('lib/head').event_count())
end
return { 'ok', open_since }
