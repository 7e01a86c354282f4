#!lua flags=no-writes
-- Reads the details of some versions of a file, and none of their content.
-- Owner:   a session or a user
-- Replies: {ok, how many versions it has, the first version read, sealed details}
local files = require 'artifacts/lib/files'

local count = files.count(args.file)
local first = math.min(args.first or math.max(count - 1, 0), count)
local found, bytes = {}, 0
while first + #found < count and #found < args.limit and bytes < call.SLICE_BYTES do
  local details = redis.call('HGET', files.hash, files.field(args.file, first + #found, 'details'))
  found[#found + 1], bytes = details, bytes + #details
end
return { 'ok', count, first, found }
