#!lua flags=no-writes
-- Finds, in one slice of a partition's schedule, the sessions whose runs the index lacks.
-- Format 1 had no index, so its runs enter it only with their session's next change of a run.
-- Owner:   a partition
-- Replies: {ok, next cursor, members}
local index = require 'runs/lib/index'

local slice, unlisted = redis.call('ZSCAN', args.schedule, args.cursor, 'COUNT', 500), {}
for i = 1, #slice[2], 2 do
  local member = slice[2][i]
  if not index.has_unfinished(member) then unlisted[#unlisted + 1] = member end
end
return { 'ok', slice[1], unlisted }
