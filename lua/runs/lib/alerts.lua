-- Tells every worker of the app that one of a session's runs is cancelled, lost or an orphan. That
-- is rare, so a worker needs no subscription for each of its runs.
local alerts = {}

-- Only a cue to ask. It may fail, as in lib/feed.
function alerts.send()
  local channel = string.gsub(args.run_keys.schedule, '[^:]*}:runs$', '0}:runs')
  redis.pcall('PUBLISH', channel .. call.settings.channel_suffix, args.run_keys.member)
end

return alerts
