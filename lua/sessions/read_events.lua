#!lua flags=no-writes
-- Reads the events in some ranges of positions, in order, as far as one reply should go.
-- Owner:   a session
-- Replies: {ok, events, the write id before the first of them}
--          | {replaced} if the session no longer has the event `anchor`
--          | {missing} | {damaged} | {archived, copy}
local head = require 'lib/head'
local slices = require 'lib/slices'

local session, problem = head.open(keys)
if not session then return { problem } end
if session.archived then return { 'archived', session.archived } end
if not slices.has(session, args.anchor) then return { 'replaced' } end

return { 'ok', slices.events(slices.read(session, args.ranges)) }
