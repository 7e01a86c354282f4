-- A partition lists every copy that it has let an archiver write to SQL, as "<member>:<copy id>":
-- first as pending, then as committed, until its rows are deleted. A third list has those of them
-- whose owner was erased, which get no grace.

local listing = { pending = args.lists.pending, committed = args.lists.committed }

function listing.entry(copy)
  return args.member .. ':' .. copy
end

return listing
