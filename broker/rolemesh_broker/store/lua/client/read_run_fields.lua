#!lua flags=no-writes
-- One field each of many runs. A pipeline would cost the client far more. ARGV: a run and a field for each.
local found = {}
for at = 1, #ARGV, 2 do found[#found + 1] = redis.call('HGET', K.run .. ARGV[at], ARGV[at + 1]) end
return found
