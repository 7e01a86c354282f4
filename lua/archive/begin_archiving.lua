#!lua flags=allow-oom
-- Names the only copy that may replace an idle session's events. Without one, it only looks.
-- Owner:   a session
-- Replies: {ok, id of the last event, the partition's store id} | {in_use} | {nothing_to_move}
--          | {missing} | {damaged}
local head = require 'lib/head'
local listing = require 'archive/lib/listing'

local refusal = guard.wrong_type(listing.pending, 'zset')
if refusal then return refusal end
local session, problem = head.open(keys)
if not session then return { problem } end
if session.archived or session.count == 0 then return { 'nothing_to_move' } end
if tonumber(session.time) > args.idle_since or require('archive/lib/usage').is_in_use() then
  return { 'in_use' }
end
if not args.copy then return { 'ok', session.last, '' } end

local store = redis.call('HGET', keys.layout, 'archive') or args.copy
redis.call('HSET', keys.layout, 'archive', store)
redis.call('HSET', keys.head, 'archiving', args.copy)
redis.call('ZADD', listing.pending, 0, listing.entry(args.copy))
return { 'ok', session.last, store }
