#!lua flags=allow-oom
-- Deletes a file with all its versions.
-- Owner:   a session or a user
-- Replies: {ok}
local attachments = require 'lib/attachments'
local files = require 'artifacts/lib/files'

local refusal = guard.wrong_type(files.hash, 'hash')
if refusal then return refusal end

for version = 0, files.count(args.file) - 1 do
  redis.call('HDEL', files.hash,
    files.field(args.file, version, 'details'), files.field(args.file, version, 'part'))
end
redis.call('HDEL', files.hash, args.file, args.file .. ':name')
-- The last field is the record of its encryption key.
if files.has_few_fields(files.hash) and #redis.call('HKEYS', files.hash) == 1 then
  redis.call('UNLINK', files.hash)
  attachments.unlist(keys.sessions_with_artifacts, args.member)
end
return request.conclude('ok')
