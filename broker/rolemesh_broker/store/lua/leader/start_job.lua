#!lua flags=allow-oom
-- Record that the leader starts a job, and delete the records of jobs that it has finished.
-- ARGV: orchestrator, epoch, the job or '', then the finished jobs.
-- Returns how many earlier leaders started this job and did not finish it, or nil to a former leader.
--include common

if not is_leader(ARGV[1], ARGV[2]) then return false end

for at = 4, #ARGV do redis.call('HDEL', K.strikes, ARGV[at]) end
if ARGV[3] == '' then return 0 end
local begun = redis.call('HINCRBY', K.strikes, ARGV[3], 1)
redis.call('EXPIRE', K.strikes, 3600)
return begun - 1
