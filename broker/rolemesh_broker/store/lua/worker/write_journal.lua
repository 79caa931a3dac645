#!lua flags=allow-oom
-- Write entries to a task's journal, if its lease stands, and settle a call either way. Safe to apply twice.
-- ARGV: worker, offer, journal, the submitted run, a reservation's id and receipt, then each entry's number and JSON.
-- Returns whether the lease stands.
--include common
--include limits
--include calls

if ARGV[5] ~= '' then
  settle_call(ARGV[2], ARGV[5], cjson.decode(ARGV[6]))
  save_buckets()
end
if redis.call('SISMEMBER', K.leases .. ARGV[1], ARGV[2]) == 0 then return false end
if #ARGV > 6 then
  redis.call('HSET', K.journal .. ARGV[3], 'owner', ARGV[4], unpack(ARGV, 7))
  redis.call('SADD', K.journals .. ARGV[4], ARGV[3])
end
return true
