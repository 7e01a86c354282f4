#!lua flags=no-writes
-- Reads some fields of a user's memory.
-- Owner:   a user
-- Replies: {ok, each value or ''}, with no values if the log lacks the caller's anchor
local stamps = require 'memory/lib/stamps'

if not stamps.match(args.anchor, args.stamp) then return { 'ok', {} } end
local values = redis.call('HMGET', keys.memory, unpack(args.fields))
for i = 1, #args.fields do
  values[i] = values[i] or ''
end
return { 'ok', values }
