#!lua flags=allow-oom
-- Step 3 of a cross-slot write: applies or drops an intent. Anyone who knows its verdict may.
-- Owner:   an app
-- Replies: {ok} | {gone}
local feed = require 'lib/feed'
local intent = require 'lib/intent'
local state = require 'lib/state'

if intent.pending()[1] ~= args.intent_id then return { 'gone' } end

if args.verdict == 'committed' then
  local stored = intent.read()
  state.check(stored.changes) -- only finds the overwritten keys: no other writer got in
  call.record_layout()
  state.apply(stored.changes, stored.write_id)
end
redis.call('UNLINK', keys.intent)
feed.publish()
return { 'ok' }
