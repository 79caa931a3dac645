-- Carry out a run's rewrite: a stored list of commands that deletes, archives, redacts or restores it.
-- One call does a bounded part. The list is in the store, so the next leader finishes what this one began.
--include delete_run
--include erase

-- These take the run and their own arguments. One that returns false is not finished, and is called again.
local steps = {hollow = hollow, drop_parts = drop_parts, forget = forget}

function steps.drop_letters(run)
  local roles = redis.call('SMEMBERS', K.ticket_roles)
  return drain(K.dead_letters_of_run .. run, function(letter)
    redis.call('HDEL', K.letters, letter)
    redis.call('ZREM', K.dead_letter_index, letter)
    for _, role in ipairs(roles) do redis.call('ZREM', K.dead_letters_of_role .. role, letter) end
    allowance = allowance - #roles
  end)
end

-- The draft takes a key's place, so no reader sees a key that is half written.
function steps.put(run, key)
  redis.call('UNLINK', key) -- RENAME would free a large key in Redis's main thread.
  redis.call('RENAME', K.draft .. run, key)
end

function steps.put_journal(run, journal)
  if (redis.call('HGET', K.journal .. journal, 'owner') or run) ~= run then
    redis.call('UNLINK', K.draft .. run)
    return
  end
  redis.call('HSET', K.draft .. run, 'owner', run)
  steps.put(run, K.journal .. journal)
  redis.call('SADD', K.journals .. run, journal)
end

function steps.put_run(run)
  for name, value in pairs(unlink_run(run)) do redis.call('HSETNX', K.draft .. run, name, value) end
  steps.put(run, K.run .. run)
end

-- Returns whether the rewrite is finished.
local function advance(run)
  local list = K.rewrite .. run
  while allowance > 0 do
    local length = redis.call('LPOP', list)
    if not length then
      redis.call('SREM', K.rewriting, run)
      return true
    end
    local words = redis.call('LPOP', list, length)
    local name = words[1]
    for _, word in ipairs(words) do allowance = allowance - 0.25 - #word / 1024 end
    if erase[name] then
      erase[name](unpack(words, 2))
    elseif not steps[name] then
      redis.call(unpack(words))
    elseif steps[name](run, unpack(words, 2)) == false then
      redis.call('LPUSH', list, name, 1) -- Such a step has no arguments.
    end
  end
  return false
end
