#!lua
-- Removes what rewinds have undone, then adds each item whose state is still as the caller saw it.
-- Owner:   a user
-- Replies: {ok, how many were added} | {erased}
local keyring = require 'lib/keyring'
local log = require 'memory/lib/log'
local retention = require 'lib/retention'

local refusal = guard.wrong_type(keys.memory, 'hash')
  or keyring.refusal_for(keys.memory) or guard.erased(args.origins)
if refusal then return refusal end

for _, undone in ipairs(args.undone) do
  local states = log.states(undone.id)
  if states then
    log.erase(states[undone.session], 'r')
    states[undone.session] = 'r' .. undone.rewind
    log.set_states(undone.id, states)
  end
end

-- What add_memory adds takes the place of the events with its id, now and when they come again.
local function is_as_seen(states, session, seen)
  return states and (states[session] or '') == seen
    and (session == log.DIRECT or not states[log.DIRECT])
end

local added = 0
for _, addition in ipairs(args.additions) do
  local item, states = addition.item, log.states(addition.item.id)
  if addition.seen == '*' or is_as_seen(states, item.session, addition.seen) then
    log.has_waste = log.has_waste or not states -- the mark of its deletion
    states = states or {}
    log.erase(states[item.session], 'r')
    if addition.seen == '*' and item.session == log.DIRECT then
      states[log.DIRECT] = nil
      for _, state in pairs(states) do
        log.erase(state, 'd')
      end
      states = {}
    end
    states[item.session] = log.add(item.kind, item.id .. item.session .. item.invocation, item.body)
    log.set_states(item.id, item.kind ~= 'd' and states or nil)
    added = added + 1
  end
end
if log.has_waste then log.sweep() end
if redis.call('EXISTS', keys.memory) == 1 then
  call.record_layout()
  keyring.record_in(keys.memory)
  retention.keep_user_data()
end
return request.conclude('ok', call.digits(added))
