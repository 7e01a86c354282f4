-- Takes a call's keys and arguments in order. Only the code behind `args` and `keys` uses it, which
-- _store/calls.py writes from the fields of the call's Python class.
local reader = { keys_taken = 0 }

local taken = 1 -- ARGV[1] is the service's settings

function reader.key()
  reader.keys_taken = reader.keys_taken + 1
  return KEYS[reader.keys_taken]
end

function reader.text()
  taken = taken + 1
  return ARGV[taken]
end

function reader.number()
  taken = taken + 1
  return tonumber(ARGV[taken])
end

function reader.flag()
  return reader.text() == '1'
end

function reader.list(read_item)
  local items = {}
  for i = 1, reader.number() do
    items[i] = read_item()
  end
  return items
end

return reader
