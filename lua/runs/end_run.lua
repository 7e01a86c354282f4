#!lua flags=allow-oom
-- Gives a run its final status, and frees the turn.
-- Owner:   a session
-- Replies: {ok} | {lost}
local ending = require 'runs/lib/ending'
local ledger = require 'runs/lib/ledger'

local run = ledger.kept(args.id, args.token)
if not run then return { 'lost' } end

run.invocation_id = args.invocation_id or run.invocation_id
ending.finish(run, args.status, args.error)
ledger.save()
ledger.wake('status')
return request.conclude('ok')
