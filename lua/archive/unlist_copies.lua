#!lua flags=allow-oom
-- Forgets copies whose rows are deleted.
-- Owner:   a partition
-- Replies: {ok}
local args = require 'args'
local call = require 'lib/call'
local request = require 'lib/request'

local refusal = request.answer() or call.disagreement()
if refusal then return refusal end

redis.call('ZREM', args.lists.pending, unpack(args.entries))
redis.call('ZREM', args.lists.committed, unpack(args.entries))
redis.call('ZREM', args.lists.erased, unpack(args.entries))
return { 'ok' }
