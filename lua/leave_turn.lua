#!lua flags=allow-oom
-- Gives up a turn, or a place in line.
-- Keys:      a session's
-- Arguments: token
-- Replies:   {ok} | {duplicate} | {lost} if the caller did not hold the turn
local call = require 'call'
local guard = require 'guard'
local keys = require 'keys'
local receipt = require 'receipt'

local token = call.text()

if receipt.is_resend() then return { 'duplicate' } end
redis.call('ZREM', keys.turn_queue, token)
redis.call('HDEL', keys.turn, token)
if guard.lost_turn(token) then return { 'lost' } end
redis.call('HDEL', keys.turn, 'holder', 'until')
receipt.leave()
return { 'ok' }
