#!lua
-- Gathers a slice of an imported session's events where no reader looks. If the importer dies,
-- they expire.
-- Owner:   a session
-- Replies: {ok} | {duplicate} | {expired}
local events = require 'lib/events'
local head = require 'lib/head'

local STAGED_MS = 600000

local count = redis.call('XLEN', args.staged_events)
if count < args.so_far or (count > 0 and redis.call('EXISTS', args.staged_digests) == 0) then
  return { 'expired' }
end

if count == args.so_far then
  local session = head.new(args.write_id, '')
  session.count, session.newest = count, events.newest(args.staged_events)
  for _, event in ipairs(args.events) do
    events.add(args.staged_events, session, event, args.write_id)
    redis.call('HSET', args.staged_digests, event.digest, session.last)
  end
end
redis.call('PEXPIREAT', args.staged_events, call.now + STAGED_MS)
redis.call('PEXPIREAT', args.staged_digests, call.now + STAGED_MS)
return { count == args.so_far and 'ok' or 'duplicate' }
