#!lua flags=allow-oom
-- Note that the leader is about to do a job, and forget the jobs that it has got past.
-- ARGV: orchestrator, epoch, the job or '', then the jobs to forget.
-- Returns nothing to a deposed leader; else how many leaders began this job before and did not get past it.
local id, epoch = unpack(redis.call('HMGET', K.leader, 'id', 'epoch'))
if id ~= ARGV[1] or epoch ~= ARGV[2] then return false end

for at = 4, #ARGV do redis.call('HDEL', K.strikes, ARGV[at]) end
if ARGV[3] == '' then return 0 end
local begun = redis.call('HINCRBY', K.strikes, ARGV[3], 1)
redis.call('EXPIRE', K.strikes, 3600)
return begun - 1
