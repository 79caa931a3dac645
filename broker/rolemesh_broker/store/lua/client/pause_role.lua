#!lua flags=allow-oom
-- Pause or resume a role. ARGV: role, and 1 to pause.
--include common

redis.call(ARGV[2] == '1' and 'SADD' or 'SREM', K.paused, ARGV[1])
post('nudge', '{}')
