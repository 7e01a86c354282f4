#!lua flags=no-writes
-- Reads the state that the owner has of its own.
-- Owner:   an app, a user or a session
-- Replies: {ok, keys and records or 'same', pending intent, 1 if the layout is recorded}
--          | {missing} | {damaged}
local head = require 'lib/head'
local intent = require 'lib/intent'

if keys.head then
  local session, problem = head.open(keys)
  if not session then return { problem } end
end

local hash = keys.session_state or keys.user_state or keys.app_state
local records
if args.key then
  local record = redis.call('HGET', hash, args.key)
  records = record and { args.key, record } or {}
else
  records = require('lib/versions').unless_known(hash, args.version)
end

local pending = intent.pending()
if pending[1] and pending[1] == args.committed_intent then
  records = require('lib/state').preview(records, intent.read().changes, args.key)
end
return { 'ok', records, pending, call.stored_feed_ttl and 1 or 0 }
