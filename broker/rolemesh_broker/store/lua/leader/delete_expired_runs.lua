#!lua flags=allow-oom
-- Delete the runs whose retention has passed, with their child runs. An open dead letter restarts a run's retention.
-- ARGV: orchestrator, epoch, retention in seconds, the most runs to examine.
-- Returns how many runs it examined, or that maximum if it had to stop early.
--include common
--include delete_run

if not is_leader(ARGV[1], ARGV[2]) then return 0 end

local due = redis.call('ZRANGE', K.expiry, '-inf', now / 1000 - ARGV[3], 'BYSCORE', 'LIMIT', 0, ARGV[4])
for _, run in ipairs(due) do
  if redis.call('EXISTS', K.dead_letters_of_run .. run) == 1 then
    redis.call('ZADD', K.expiry, now / 1000, run)
  elseif redis.call('SISMEMBER', K.rewriting, run) == 0 then
    if work_left <= 0 or not delete_run(run) then return tonumber(ARGV[4]) end
  end
end
return #due
