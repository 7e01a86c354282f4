#!lua
-- Changes state with no event. A session's revision stays, so a turn in flight goes on.
-- Owner:   an app, a user or a session
-- Replies: {ok} | {missing} | {damaged} | {busy, intent} | {conflict, records}
--          | {late} | {erased}
local feed = require 'lib/feed'
local head = require 'lib/head'
local intent = require 'lib/intent'
local keyring = require 'lib/keyring'
local retention = require 'lib/retention'
local state = require 'lib/state'

local refusal = guard.erased(args.origins)
if refusal then return refusal end
local session, problem
if keys.head then
  session, problem = head.open(keys)
  if not session then return { problem } end
end
local pending = intent.pending()
if #pending > 0 then return { 'busy', pending } end
refusal = (args.sets_keys and keyring.refusal(state.hashes_set_by(args.changes)))
  or state.check(args.changes) or intent.refusal(args.intent_id)
if refusal then return refusal end

call.record_layout()
if args.sets_keys then keyring.record() end
state.apply(args.changes, args.write_id)
if session then
  session.imported = '0'
  retention.save(session, args.member)
elseif keys.user_state then
  retention.keep_user_data()
end
intent.commit(args.intent_id)
feed.publish()
return request.conclude('ok')
