-- Checks and applies changes to the three state hashes. A field's record is the id of the write
-- that set it (its version), then bytes that Lua never decodes.
--
-- A change is a `Change` of _store/types.py.
-- A check says what to do if the key's version differs ('' is the version of an absent key):
--   none     nothing
--   report   write it, and report the key as overwritten
--   require  refuse the write
--   replace  refuse the write; if it does not differ, report the key as overwritten
local feed = require 'lib/feed'
local versions = require 'lib/versions'

local state = {}

local VERSION_LENGTH = 18
local HASHES = versions.HASHES

local function as_json(names)
  return #names > 0 and cjson.encode(names) or '[]'
end

-- The hashes in which the changes set keys.
function state.hashes_set_by(changes)
  local hashes, found = {}, {}
  for _, change in ipairs(changes) do
    if #change.assignments > 0 and not found[change.scope] then
      hashes[#hashes + 1], found[change.scope] = HASHES[change.scope], true
    end
  end
  return hashes
end

-- Returns the reply that refuses the changes, or nil and the overwritten keys as JSON.
function state.check(changes)
  local conflicts, all_overwritten = {}, {}
  for _, change in ipairs(changes) do
    local overwritten = {}
    for _, assignment in ipairs(change.assignments) do
      local check = assignment.check
      if check ~= 'none' then
        local record = redis.call('HGET', HASHES[change.scope], assignment.key) or ''
        local differs = string.sub(record, 1, VERSION_LENGTH) ~= assignment.version
        if differs and check ~= 'report' then
          conflicts[#conflicts + 1] = assignment.key
          conflicts[#conflicts + 1] = record
        elseif differs or check == 'replace' then
          overwritten[#overwritten + 1] = assignment.key
          all_overwritten[#all_overwritten + 1] = assignment.key
        end
      end
    end
    change.overwritten = as_json(overwritten)
  end
  if #conflicts > 0 then
    return { 'conflict', conflicts }
  end
  return nil, as_json(all_overwritten)
end

-- A hash's keys and records as they will be after `changes`: all, or only the `wanted` key's.
function state.preview(records, changes, wanted)
  local by_key, result = {}, {}
  for i = 1, #records, 2 do
    by_key[records[i]] = records[i + 1]
  end
  for _, change in ipairs(changes) do
    for _, assignment in ipairs(change.assignments) do
      by_key[assignment.key] = assignment.record
    end
    for _, key in ipairs(change.removals) do
      by_key[key] = nil
    end
  end
  for key, record in pairs(by_key) do
    if not wanted or key == wanted then
      result[#result + 1] = key
      result[#result + 1] = record
    end
  end
  return result
end

function state.apply(changes, write_id)
  for _, change in ipairs(changes) do
    local hash = HASHES[change.scope]
    for _, assignment in ipairs(change.assignments) do
      redis.call('HSET', hash, assignment.key, assignment.record)
    end
    for _, key in ipairs(change.removals) do
      redis.call('HDEL', hash, key)
    end
    versions.record(hash, write_id)
    feed.record(change, write_id)
  end
end

return state
