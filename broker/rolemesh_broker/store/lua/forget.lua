-- Take a submitted run, with its children, out of the store.

-- Leave only the run's own hash and its place in the indexes.
local function hollow(run)
  for _, child in ipairs(redis.call('SMEMBERS', K.family .. run)) do
    redis.call('UNLINK', K.run .. child, K.history .. child)
  end
  for _, journal in ipairs(redis.call('SMEMBERS', K.journals .. run)) do
    -- A fork takes over the journal of a task that it runs again.
    if redis.call('HGET', K.journal .. journal, 'owner') == run then redis.call('UNLINK', K.journal .. journal) end
  end
  redis.call('UNLINK', K.history .. run, K.family .. run, K.journals .. run, K.budget .. run)
  local copy = redis.call('HGET', K.run .. run, 'archive')
  if copy then redis.call('ZADD', K.litter, 0, copy) end
end

local function forget(run)
  local definition = redis.call('HGET', K.run .. run, 'definition')
  if definition and redis.call('HINCRBY', K.definition_uses, definition, -1) <= 0 then
    redis.call('HDEL', K.definition_uses, definition)
    redis.call('HDEL', K.definitions, definition)
  end
  hollow(run)
  redis.call('UNLINK', K.run .. run)
  for _, index in ipairs({K.expiry, K.due, K.runs}) do redis.call('ZREM', index, run) end
  for _, status in ipairs({'succeeded', 'failed', 'cancelled'}) do redis.call('ZREM', K.runs_in .. status, run) end
end
