#!lua flags=allow-oom
-- Store a thread's summary of the turns up to `through`, unless the stored one covers as many. The origin changes when
-- the thread expires or a turn is erased, so the summary cannot bring either back. Returns whether the lease is held.

local worker, offer, thread, origin, name, through, summary = unpack(ARGV)
if redis.call('SISMEMBER', K.leases .. worker, offer) == 0 then return false end
local stored_origin, covered = unpack(redis.call('HMGET', K.turns .. thread, 'origin', 'c:' .. name))
if stored_origin == origin and tonumber(covered or 0) < tonumber(through) then
  redis.call('HSET', K.turns .. thread, 'c:' .. name, through, 's:' .. name, summary)
end
return true
