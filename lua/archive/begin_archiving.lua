#!lua flags=allow-oom
-- Names the only copy that may replace an idle session's events. Without one, it only looks.
-- Owner:   a session
-- Replies: {ok, id of the last event, the partition's store id} | {in_use} | {nothing_to_move}
--          | {missing} | {damaged}
local archiving = require 'archive/lib/archiving'
local head = require 'lib/head'

local refusal = guard.wrong_type(args.lists.pending, 'zset')
if refusal then return refusal end
local session, problem = head.open(keys)
if not session then return { problem } end
if session.archived or session.count == 0 then return { 'nothing_to_move' } end
if archiving.is_in_use(session) then return { 'in_use' } end
if not args.copy then return { 'ok', session.last, '' } end

local store = redis.call('HGET', keys.layout, 'archive') or args.copy
redis.call('HSET', keys.layout, 'archive', store)
redis.call('HSET', keys.head, 'archiving', args.copy)
redis.call('ZADD', args.lists.pending, 0, archiving.entry())
return { 'ok', session.last, store }
