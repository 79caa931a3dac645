#!lua flags=allow-oom
-- Delete runs that ended longer ago than the retention, each with all of its child runs.
-- One with an open dead letter stays, and is looked at again one retention later.
-- ARGV: orchestrator, epoch, retention in seconds, the most runs to look at.
-- Returns how many it looked at, or that most if it had to stop early.
--include common
--include delete_run

local id, epoch = unpack(redis.call('HMGET', K.leader, 'id', 'epoch'))
if id ~= ARGV[1] or epoch ~= ARGV[2] then return 0 end

local due = redis.call('ZRANGE', K.expiry, '-inf', now / 1000 - ARGV[3], 'BYSCORE', 'LIMIT', 0, ARGV[4])
for _, run in ipairs(due) do
  if redis.call('EXISTS', K.dead_letters_of_run .. run) == 1 then
    redis.call('ZADD', K.expiry, now / 1000, run)
  elseif redis.call('SISMEMBER', K.rewriting, run) == 0 then
    if allowance <= 0 or not forget(run) then return tonumber(ARGV[4]) end
  end
end
return #due
