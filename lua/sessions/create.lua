#!lua
-- Creates a session with its initial state.
-- Owner:   a session
-- Replies: {ok, user state, app state} | {exists}
--          | {turn_lost} | {conflict, records} | {late} | {erased}
local feed = require 'lib/feed'
local head = require 'lib/head'
local intent = require 'lib/intent'
local keyring = require 'lib/keyring'
local retention = require 'lib/retention'
local state = require 'lib/state'

local function with_shared_state()
  return { 'ok', redis.call('HGETALL', keys.user_state), redis.call('HGETALL', keys.app_state) }
end

if request.earlier_reply then return with_shared_state() end
if guard.lost_turn(args.fence) then return { 'turn_lost' } end
if redis.call('EXISTS', keys.head) == 1 then return { 'exists' } end
local refusal = guard.erased(args.origins) or keyring.refusal({ keys.user_state, keys.app_state })
  or state.check(args.changes) or intent.refusal(args.intent_id)
if refusal then return refusal end

call.record_layout()
keyring.record()
retention.clear_session() -- eviction may have left parts of an earlier session with this id
state.apply(args.changes, args.write_id)
retention.save(head.new(args.write_id, args.time), args.member)
intent.commit(args.intent_id)
request.conclude('ok')
feed.publish()
return with_shared_state()
