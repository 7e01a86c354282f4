-- Tells whether Redis may have lost a run's latest writes, in a failover or a restart.
--
-- A primary gets a new replication id with each start and each promotion. A run's record has the
-- id under which its replica last found it whole, so another id means that nobody has checked.
local head = require 'lib/head'
local ledger = require 'runs/lib/ledger'

local rollback = {}

local replication_id

-- '' on a server that does not say.
function rollback.replication_id()
  if not replication_id then
    local info = redis.pcall('INFO', 'replication')
    replication_id = type(info) == 'string' and string.match(info, 'master_replid:(%x+)') or ''
  end
  return replication_id
end

-- The server's replication id, if the run has not been found whole under it.
function rollback.unchecked_id(run)
  local id = (run.replication_id or '') ~= '' and rollback.replication_id() or ''
  return id ~= '' and id ~= run.replication_id and id or nil
end

-- Whether Redis lacks writes that it confirmed to the ticket which had the turn. The record keeps
-- the answer, for the replica that will end the run.
function rollback.is_proven(run, confirmed)
  if not confirmed then return false end
  local events = head.event_count()
  local has_all = run.written >= confirmed.frames and events >= confirmed.events
  if has_all and run.holder == run.ticket then return false end
  run.may_be_rolled_back = true
  ledger.store(run)
  return true
end

return rollback
