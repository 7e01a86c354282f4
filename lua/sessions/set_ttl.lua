#!lua flags=allow-oom
-- Gives a session a lifetime of its own, counted from now and from each later write.
-- Owner:   a session
-- Replies: {ok} | {missing} | {damaged}
local head = require 'lib/head'
local retention = require 'lib/retention'

local session, problem = head.open(keys)
if not session then return { problem } end

session.ttl, session.imported = args.ttl, '0'
retention.save(session, args.member)
return request.conclude('ok')
