#!lua flags=allow-oom
-- Erases a memory, and remembers its id so that adding its session again does not bring it back.
-- Owner:   a user
-- Replies: {ok}
local log = require 'memory/lib/log'

local refusal = guard.wrong_type(keys.memory, 'hash')
if refusal then return refusal end

local states = log.states(args.id) or {}
if next(states) then log.sweep() end -- first, while the id's earlier deletions mark nothing
for _, state in pairs(states) do
  if string.match(state, '^%d+$') then
    log.erase(state, 'd')
    log.set_states(args.id, nil)
  end
end
return request.conclude('ok')
