#!lua flags=allow-oom
-- Deletes a session, or what is left of one.
-- Keys:      a session's
-- Arguments: write id, index member, turn token, notice
-- Replies:   {ok} | {duplicate} | {turn_lost}
local call = require 'call'
local expiry = require 'expiry'
local feed = require 'feed'
local guard = require 'guard'
local receipt = require 'receipt'
local retention = require 'retention'

local write_id, member, turn_token, notice = call.text(), call.text(), call.text(), call.text()

local refusal = guard.refusal()
if refusal then return refusal end
-- By now the id may belong to a new session.
if receipt.is_resend() then return { 'duplicate' } end
if guard.lost_turn(turn_token) then return { 'turn_lost' } end

if retention.clear_session() then
  feed.record({ scope = 'session', notice = notice, overwritten = '[]' }, write_id)
end
expiry.unlist(member)
if call.settings.user_ttl > 0 then
  retention.keep_user_state()
end
receipt.leave()
feed.publish()
return { 'ok' }
