#!lua flags=no-writes
-- Find the candidates that the limits would admit now, in order. This takes nothing: a worker's claim does that.
-- ARGV: the needs of the offers that no worker has claimed yet, and the needs of the candidates.
-- Returns, for each candidate, the bucket and the wait in milliseconds of each need that does not fit.
--include common
--include limits

for _, needs in ipairs(cjson.decode(ARGV[1])) do take(needs) end

local blocked, verdicts = {}, {}
for index, needs in ipairs(cjson.decode(ARGV[2])) do
  local refusals = {}
  for _, need in ipairs(needs) do
    local wait = blocked[need.bucket] or wait_for(need)
    if wait > 0 then
      blocked[need.bucket] = wait
      refusals[#refusals + 1] = {need.bucket, wait}
    end
  end
  if #refusals == 0 then
    take(needs)
  else
    for _, need in ipairs(needs) do
      if need.insist then blocked[need.bucket] = blocked[need.bucket] or SLOT_WAIT end
    end
  end
  verdicts[index] = refusals
end
return verdicts
