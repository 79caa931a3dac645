#!lua flags=no-writes
-- Which requests the limits would admit now, in order. Nothing is taken: the claim does that.
-- ARGV: the needs of offers that are on their way to a worker; the needs of the candidates.
-- Returns, for each candidate, the bucket and the wait in milliseconds of each need that refuses it.
--include common
--include limits

for _, needs in ipairs(cjson.decode(ARGV[1])) do take(needs) end

local closed, verdicts = {}, {}
for index, needs in ipairs(cjson.decode(ARGV[2])) do
  local refusals = {}
  for _, need in ipairs(needs) do
    local wait = closed[need.bucket] or wait_for(need)
    if wait > 0 then
      closed[need.bucket] = wait
      refusals[#refusals + 1] = {need.bucket, wait}
    end
  end
  if #refusals == 0 then
    take(needs)
  else
    for _, need in ipairs(needs) do
      if need.insist then closed[need.bucket] = closed[need.bucket] or SLOT_WAIT end
    end
  end
  verdicts[index] = refusals
end
return verdicts
