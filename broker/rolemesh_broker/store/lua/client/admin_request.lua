#!lua flags=allow-oom
-- Ask the leader's archivist for something. ARGV: the Chore. Returns whether a leader is there to answer.
--include common

return has_leader() and redis.call('RPUSH', K.chores, ARGV[1])
