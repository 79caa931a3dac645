#!lua flags=allow-oom
-- Post a request to the leader, and return whether there is one. A cancellation takes effect at once, and is the only
-- request that is posted without a leader.
--include common

local kind, body, cancelled_run = unpack(ARGV)
if cancelled_run ~= '' then redis.call('SADD', K.cancelling, cancelled_run) end
if has_leader() or cancelled_run ~= '' then post(kind, body) end
return has_leader()
