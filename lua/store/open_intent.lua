#!lua
-- Step 1 of a cross-slot write: checks its changes to app state and reserves that state for them.
-- Owner:   an app
-- Replies: {ok, intent id, overwritten keys} | {busy, intent} | {conflict, records}
local intent = require 'lib/intent'
local keyring = require 'lib/keyring'
local state = require 'lib/state'

local pending = intent.pending()
local id = pending[1]
if id and string.match(id, ':(.*)') ~= args.nonce then return { 'busy', pending } end
local refusal = keyring.refusal(state.hashes_set_by(args.changes))
if refusal then return refusal end
local conflict, overwritten = state.check(args.changes)
if conflict then return conflict end

if not id then
  id = call.digits(call.now + args.allowance_ms) .. ':' .. args.nonce
  intent.write(id, args.partition, args.write_id, args.changes)
end
return { 'ok', id, overwritten }
