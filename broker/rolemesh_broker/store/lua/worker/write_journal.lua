#!lua flags=allow-oom
-- Settle a call, then write entries to the task's journal if the worker still has the lease. The script is idempotent.
-- Returns whether the worker has the lease. After the named arguments come each entry's number and JSON.
--include common
--include limits
--include calls

local worker, offer, journal, root_run, reservation, receipt = unpack(ARGV, 1, 6)
if reservation ~= '' then
  settle_call(offer, reservation, cjson.decode(receipt))
  save_buckets()
end
if redis.call('SISMEMBER', K.leases .. worker, offer) == 0 then return false end
if #ARGV > 6 then
  redis.call('HSET', K.journal .. journal, 'owner', root_run, unpack(ARGV, 7))
  redis.call('SADD', K.journals .. root_run, journal)
end
return true
