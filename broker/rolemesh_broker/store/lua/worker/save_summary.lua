#!lua flags=allow-oom
-- Store a thread's summary, unless one that covers as much is there. It does not bring back an expired thread,
-- nor a turn that was erased since the worker read it.
-- ARGV: worker, offer, thread, its origin, the summary's name, the last turn that it covers, its JSON.
-- Returns whether the lease stands.

if redis.call('SISMEMBER', K.leases .. ARGV[1], ARGV[2]) == 0 then return false end
local key = K.turns .. ARGV[3]
local origin, covered = unpack(redis.call('HMGET', key, 'origin', 'c:' .. ARGV[5]))
if origin == ARGV[4] and tonumber(covered or 0) < tonumber(ARGV[6]) then
  redis.call('HSET', key, 'c:' .. ARGV[5], ARGV[6], 's:' .. ARGV[5], ARGV[7])
end
return true
