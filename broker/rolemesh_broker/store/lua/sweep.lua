#!lua flags=allow-oom
-- Delete runs that ended longer ago than the retention, each with all of its child runs.
-- One with an open dead letter stays, and is looked at again one retention later.
-- ARGV: orchestrator, epoch, retention in seconds, the most runs to look at.
-- Returns how many it looked at.
--include common

local id, epoch = unpack(redis.call('HMGET', K.leader, 'id', 'epoch'))
if id ~= ARGV[1] or epoch ~= ARGV[2] then return 0 end

local due = redis.call('ZRANGE', K.expiry, '-inf', now / 1000 - ARGV[3], 'BYSCORE', 'LIMIT', 0, ARGV[4])
for _, run in ipairs(due) do
  if redis.call('EXISTS', K.letters_of_run .. run) == 1 then
    redis.call('ZADD', K.expiry, now / 1000, run)
  else
    local definition = redis.call('HGET', K.run .. run, 'definition')
    if definition and redis.call('HINCRBY', K.definition_uses, definition, -1) <= 0 then
      redis.call('HDEL', K.definition_uses, definition)
      redis.call('HDEL', K.definitions, definition)
    end
    for _, child in ipairs(redis.call('SMEMBERS', K.family .. run)) do
      redis.call('UNLINK', K.run .. child, K.history .. child)
    end
    for _, journal in ipairs(redis.call('SMEMBERS', K.journals .. run)) do
      -- A fork takes over the journal of a task that it runs again.
      if redis.call('HGET', K.journal .. journal, 'owner') == run then redis.call('UNLINK', K.journal .. journal) end
    end
    redis.call('UNLINK', K.run .. run, K.history .. run, K.family .. run, K.journals .. run, K.budget .. run)
    for _, index in ipairs({K.expiry, K.runs, K.runs_in .. 'succeeded', K.runs_in .. 'failed', K.runs_in .. 'cancelled'}) do
      redis.call('ZREM', index, run)
    end
  end
end
return #due
