#!lua flags=no-writes
-- Reads one run by its id or its key, or else the unfinished runs or a page of all, newest first.
-- Owner:   a session
-- Replies: {ok, runs, 1 if there is an orphan} | {missing} if there is no such session
local ledger = require 'runs/lib/ledger'

if not ledger.birth then return { 'missing' } end

local header, found = ledger.header, {}
local function add(run)
  found[#found + 1] = run and ledger.reply(run) or nil
end
if args.id then
  found[1] = ledger.reply_for(args.id)
elseif args.key then
  add(ledger.find('key:' .. args.key))
elseif args.only_unfinished then
  local runs = ledger.unfinished()
  for i = #runs, 1, -1 do
    add(runs[i])
  end
elseif header then
  for number = math.min(header.count, (args.before or math.huge) - 1), header.oldest, -1 do
    if #found == args.limit then break end
    add(ledger.by_number(number))
  end
end
return { 'ok', found, ledger.has_orphan() }
