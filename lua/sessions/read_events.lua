#!lua flags=no-writes
-- Reads one slice of a session's events.
-- Owner:   a session
-- Replies: {ok, slice} | {missing} | {damaged} | {archived, copy}
local head = require 'lib/head'
local slices = require 'lib/slices'

local session, problem = head.open(keys)
if not session then return { problem } end
if session.archived then return { 'archived', session.archived } end
return { 'ok', slices.read(keys.events, session, args.first, args.last) }
