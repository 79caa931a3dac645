#!lua flags=allow-oom
-- Change a shelf, if the lease stands. A mark in the task's journal, written with it, keeps it from happening twice.
-- ARGV: shelf, lifetime, worker, offer, journal, the submitted run, the call's key, remember or forget or clear,
-- the item's id, JSON and vector, the most items.
-- Returns nothing if fenced out; else how many items the call touched.
--include memory_items

if redis.call('SISMEMBER', K.leases .. ARGV[3], ARGV[4]) == 0 then return false end
local journal, mark, kind, name = K.journal .. ARGV[5], 'm:' .. ARGV[7], ARGV[8], ARGV[9]
local touched = redis.call('HGET', journal, mark)
if touched then return touched end

drop_expired()
if kind == 'remember' then
  redis.call('HSET', items, 'i:' .. name, ARGV[10], 'v:' .. name, ARGV[11])
  redis.call('ZADD', order, new_version(), name)
  drop(redis.call('ZRANGE', order, 0, -ARGV[12] - 1))
  redis.call('PEXPIRE', items, lifetime)
  redis.call('PEXPIRE', order, lifetime)
  redis.call('SADD', K.remembered .. ARGV[6], ARGV[1] .. ' ' .. name)
  touched = 1
elseif kind == 'forget' then
  touched = drop({name})
else
  touched = redis.call('ZCARD', order)
  redis.call('UNLINK', items, order)
end
redis.call('HSET', journal, 'owner', ARGV[6], mark, touched)
redis.call('SADD', K.journals .. ARGV[6], ARGV[5])
return touched
