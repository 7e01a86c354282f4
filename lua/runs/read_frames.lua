#!lua flags=no-writes
-- Reads the frames after a given one: of one run, or of the run under way and every later one.
-- For a follower that is ahead of what an earlier holder stored, it reads on from that one's last.
-- Owner:   a session
-- Replies: {ok, the run or {}, the number of the frame before, entries, how many more follow,
--           1 if there is an orphan} | {gone} | {no_runs} | {no_run}
--          | {missing} if there is no such session
local frames = require 'runs/lib/frames'
local ledger = require 'runs/lib/ledger'

local SLICE_ENTRIES, STEP = 512, 16

if not ledger.birth then return { 'missing' } end
local header, stream = ledger.header, args.run_keys.frames
local run = args.id and ledger.find('id:' .. args.id)
if args.id and not run then return { 'no_run' } end
if not header then return { 'no_runs' } end

local function reply(before, entries, left)
  return { 'ok', run and ledger.reply(run) or {}, before, entries, left or 0, ledger.has_orphan() }
end
if run and not run.started then
  -- A follower that has had frames saw a start that Redis has since lost.
  return (args.after or 0) > 0 and { 'gone' } or reply(0, {})
end

local after = args.after == 0 and header.origin or args.after
if not after then
  local first = run or ledger.unfinished()[1]
  after = first and first.started and first.first - 1 or header.frame
end
local left_in = args.after_token ~= '' and (run or ledger.find('id:' .. args.after_run))
local holders_last = left_in and (left_in.last_frames or {})[args.after_token]
if holders_last and after > holders_last and not left_in.may_be_rolled_back then
  if holders_last == header.frame then return reply(after, {}) end
  after = holders_last
elseif args.after_token ~= '' then
  -- After a failover, another replica may have written other frames under the same numbers.
  local at = redis.call('XRANGE', stream, call.digits(after), call.digits(after))[1]
  if at and string.match(at[1], '%d+$') ~= args.after_token then return { 'gone' } end
end
local last = run and run.last or header.frame
if run and after == run.last then return reply(after, {}) end
-- The follower has got partial frames that their replica has yet to send, or to send again.
local running = ledger.unfinished()[1]
if after > last and running and running.holder == args.after_token and not (run and run.ended) then
  return reply(after, {})
end
if after > last or (run and frames.have_expired(run)) then return { 'gone' } end

local entries, bytes = {}, 0
while after + #entries < last and #entries < SLICE_ENTRIES and bytes < call.SLICE_BYTES do
  local wanted = call.digits(after + #entries + 1)
  local found = redis.call('XRANGE', stream, wanted, call.digits(last), 'COUNT', STEP)
  if not found[1] or string.match(found[1][1], '^%d+') ~= wanted then return { 'gone' } end
  for _, entry in ipairs(found) do
    entries[#entries + 1], bytes = entry, bytes + #entry[2][8]
    if bytes >= call.SLICE_BYTES then break end
  end
end
return reply(after, entries, last - after - #entries)
