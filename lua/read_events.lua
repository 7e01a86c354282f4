#!lua flags=no-writes
-- Reads one slice of a session's events.
-- Keys:      a session's
-- Arguments: first position, last position
-- Replies:   {ok, slice} | {missing} | {damaged}
local call = require 'call'
local head = require 'head'
local keys = require 'keys'
local slices = require 'slices'

local first, last = call.number(), call.number()

local refusal = call.disagreement()
if refusal then return refusal end
local session, problem = head.open(keys)
if not session then return { problem } end
return { 'ok', slices.read(keys.events, session, first, last) }
