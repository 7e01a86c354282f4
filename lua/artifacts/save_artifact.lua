#!lua
-- Adds the next version of a file.
-- Owner:   a session, which need not exist, or a user
-- Replies: {ok, version} | {other_version} if only_as_version is not the next | {erased}
local expiry = require 'lib/expiry'
local files = require 'artifacts/lib/files'
local keyring = require 'lib/keyring'
local retention = require 'lib/retention'

-- The session's own expiry if it is in this store, or else the lifetime of a new session.
local function expires()
  local moment = tonumber(redis.call('HGET', keys.head, 'expires') or '')
    or (call.settings.ttl > 0 and call.now + call.settings.ttl or 0)
  return moment > 0 and call.digits(moment) or nil
end

local refusal = guard.wrong_type(files.hash, 'hash')
  or guard.wrong_type(keys.sessions_with_artifacts, 'zset')
  or keyring.refusal_for(files.hash) or guard.erased(args.origins)
if refusal then return refusal end
local version = files.count(args.file)
if (args.only_as_version or version) ~= version then return { 'other_version' } end

call.record_layout()
keyring.record_in(files.hash)
redis.call('HSET', files.hash, args.file, version + 1, args.file .. ':name', args.name,
  files.field(args.file, version, 'details'), args.details,
  files.field(args.file, version, 'part'), args.part)
if keys.head then
  expiry.of_artifacts(args.member, expires())
end
retention.keep_user_data()
return request.conclude('ok', call.digits(version))
