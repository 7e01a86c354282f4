#!lua flags=no-writes
-- Reads the content of one version of a file.
-- Owner:   a session or a user
-- Replies: {ok, sealed part} | {missing}
local files = require 'artifacts/lib/files'

local count = files.count(args.file)
local version = args.version or count - 1
if version < 0 or version >= count then return { 'missing' } end
return { 'ok', redis.call('HGET', files.hash, files.field(args.file, version, 'part')) }
