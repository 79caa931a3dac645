#!lua flags=allow-oom
-- Change a memory scope, if the worker has the lease. A field in the task's journal makes the change happen only once.
-- Returns the number of items changed, or nil without the lease. ARGV starts with the scope and an item's lifetime.
--include memory_items
--include pieces

local worker, offer, journal, root_run, call, kind, name, item, vector, max_items = unpack(ARGV, 3)
if redis.call('SISMEMBER', K.leases .. worker, offer) == 0 then return false end
local field = 'm:' .. call
local changed = redis.call('HGET', K.journal .. journal, field)
if changed then return changed end

drop_expired()
if kind == 'remember' then
  redis.call('HSET', items, 'i:' .. name, item, 'v:' .. name, vector)
  redis.call('ZADD', order, new_version(), name)
  drop(redis.call('ZRANGE', order, 0, -max_items - 1))
  redis.call('PEXPIRE', items, lifetime)
  redis.call('PEXPIRE', order, lifetime)
  redis.call('SADD', K.remembered .. root_run, ARGV[1] .. ' ' .. name)
  changed = 1
elseif kind == 'forget' then
  changed = drop({name})
else
  changed = redis.call('ZCARD', order)
  redis.call('UNLINK', items, order)
end
own_journal(journal, root_run)
redis.call('HSET', K.journal .. journal, field, changed)
return changed
