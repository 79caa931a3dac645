#!lua flags=allow-oom
-- Put messages on the roles' queues, even if Redis is full. ARGV: a role and a message for each.
for at = 1, #ARGV, 2 do redis.call('LPUSH', K.queue .. ARGV[at], ARGV[at + 1]) end
