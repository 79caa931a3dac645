#!lua flags=allow-oom
-- The archivist's writes. A full store takes them, as they are what makes room.
-- ARGV: orchestrator, epoch, one of the operations below, and its arguments.
-- Returns nothing if fenced out.
--include common
--include rewrite

local id, epoch = unpack(redis.call('HMGET', K.leader, 'id', 'epoch'))
if id ~= ARGV[1] or epoch ~= ARGV[2] then return false end

local operations = {}

function operations.command() redis.call(unpack(ARGV, 4)) end

function operations.wake() post('nudge', '{}') end

function operations.settle()
  if tonumber(redis.call('ZSCORE', K.due, ARGV[4]) or 0) <= tonumber(ARGV[5]) then redis.call('ZREM', K.due, ARGV[4]) end
end

function operations.answer()
  redis.call('LREM', K.chores, 1, ARGV[4])
  redis.call('RPUSH', K.answer .. ARGV[5], ARGV[6])
  redis.call('EXPIRE', K.answer .. ARGV[5], 120)
end

-- Make due the runs that have ended by ARGV[5], and that the pass named ARGV[4] has not seen.
function operations.collect()
  local from = '(' .. (redis.call('HGET', K.passes, ARGV[4]) or 0)
  local page = redis.call('ZRANGE', K.expiry, from, ARGV[5], 'BYSCORE', 'LIMIT', 0, 2000, 'WITHSCORES')
  if #page == 0 then return end
  for _, run in ipairs(redis.call('ZRANGE', K.expiry, from, page[#page], 'BYSCORE')) do
    redis.call('ZADD', K.due, now / 1000, run)
  end
  redis.call('HSET', K.passes, ARGV[4], page[#page])
end

-- Whether the run, its children and its forks are as they were read. Any change to a run adds to its history or
-- alters its head.
local function unchanged(run, seal)
  if (redis.call('HGET', K.run .. run, 'archive') or '') ~= seal.archive
    or redis.call('SCARD', K.family .. run) ~= seal.children
    or redis.call('SCARD', K.dead_letters_of_run .. run) ~= seal.letters then return false end
  for _, each in ipairs(seal.runs) do
    if redis.sha1hex(redis.call('HGET', K.run .. each[1], 'head') or '') ~= each[2]
      or redis.call('LLEN', K.history .. each[1]) ~= each[3] then return false end
  end
  return true
end

-- Add to the rewrite of the run ARGV[4]. ARGV[5] is how many words it has so far, and the new words follow.
function operations.stage()
  local list = K.rewrite .. ARGV[4]
  if redis.call('SISMEMBER', K.rewriting, ARGV[4]) == 1 then return 0 end
  if ARGV[5] == '0' then redis.call('UNLINK', list) end
  redis.call('RPUSH', list, unpack(ARGV, 6))
  redis.call('EXPIRE', list, 600)
end

-- Begin a staged rewrite. ARGV from 4: the run, its seal, the number of words staged, and the address of its new copy
-- if it has one. Returns 0, and drops the rewrite, if the run has changed.
function operations.swap()
  local run, copy = ARGV[4], ARGV[7]
  if redis.call('SISMEMBER', K.rewriting, run) == 1 then return 0 end
  -- A copy that has waited too long may be deleted at any moment.
  local stale = copy ~= '' and tonumber(redis.call('ZSCORE', K.orphaned_files, copy) or 0) < now / 1000 + 60
  if stale or redis.call('LLEN', K.rewrite .. run) ~= tonumber(ARGV[6]) or not unchanged(run, cjson.decode(ARGV[5])) then
    redis.call('UNLINK', K.rewrite .. run)
    return 0
  end
  redis.call('ZREM', K.orphaned_files, copy)
  redis.call('PERSIST', K.rewrite .. run)
  redis.call('SADD', K.rewriting, run)
  advance(run)
end

-- Go on with a rewrite that has begun.
function operations.advance()
  local run = redis.call('SRANDMEMBER', K.rewriting)
  if run then advance(run) end
end

return operations[ARGV[3]]() or 1
