#!lua flags=allow-oom
-- Queue an admin request, if there is a leader to answer it. ARGV: the AdminRequest. Returns nil without a leader.
--include common

return has_leader() and redis.call('RPUSH', K.admin_requests, ARGV[1])
