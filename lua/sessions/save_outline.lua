#!lua
-- Stores which events a read may skip. It is true of any history that has the event `last`.
-- Owner:   a session
-- Replies: {ok} | {missing} | {damaged}
local head = require 'lib/head'
local slices = require 'lib/slices'

local session, problem = head.open(keys)
if not session then return { problem } end
if session.archived or not slices.has(session, args.last) then
  return { 'missing' }
end

redis.call('HSET', keys.head,
  'outline:last', args.last, 'outline:start', call.digits(args.start), 'outline', args.outline)
return { 'ok' }
