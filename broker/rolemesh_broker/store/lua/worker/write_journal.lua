#!lua flags=allow-oom
-- Settle a call, then write entries to the task's journal if the worker still has the lease. The script is idempotent.
-- Returns whether the worker has the lease. The entries follow the named arguments, as lib/journal.lua describes.
-- `last_stored` is the highest entry that the attempt knows to be stored, or 0. If a failover has lost that entry, the
-- script writes nothing and returns 'lost', because later entries would leave a gap.
--include common
--include limits
--include calls
--include pieces
--include journal

local worker, offer, journal, root_run, reservation, receipt, last_stored = unpack(ARGV, 1, 7)
if reservation ~= '' then
  settle_call(offer, reservation, cjson.decode(receipt))
  save_buckets()
end
-- The journal of a run that has been deleted or moved is not lost, and must not be written again.
if last_stored ~= '0' and redis.call('HEXISTS', K.journal .. journal, last_stored) == 0
  and redis.call('EXISTS', K.run .. root_run) == 1 then
  return 'lost'
end
return write_journal(worker, offer, journal, root_run, 8, #ARGV)
