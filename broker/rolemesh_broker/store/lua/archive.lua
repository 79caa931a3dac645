#!lua flags=allow-oom
-- The archivist's writes. A full store takes them, as they are what makes room.
-- ARGV: orchestrator, epoch, one of the operations below, and its arguments.
-- Returns nothing if fenced out.
--include common
--include forget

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
    or redis.call('SCARD', K.letters_of_run .. run) ~= seal.letters then return false end
  for _, each in ipairs(seal.runs) do
    if redis.sha1hex(redis.call('HGET', K.run .. each[1], 'head') or '') ~= each[2]
      or redis.call('LLEN', K.history .. each[1]) ~= each[3] then return false end
  end
  return true
end

local function drop_letters(run)
  local roles = redis.call('SMEMBERS', K.ticket_roles)
  for _, letter in ipairs(redis.call('SMEMBERS', K.letters_of_run .. run)) do
    redis.call('HDEL', K.letters, letter)
    redis.call('ZREM', K.letter_index, letter)
    for _, role in ipairs(roles) do redis.call('ZREM', K.letters_of_role .. role, letter) end
  end
  redis.call('UNLINK', K.letters_of_run .. run)
end

local function put_journal(run, journal, ...)
  local owner = redis.call('HGET', K.journal .. journal, 'owner')
  if owner and owner ~= run then return end
  redis.call('HSET', K.journal .. journal, 'owner', run, ...)
  redis.call('SADD', K.journals .. run, journal)
end

-- Replace or delete a run. ARGV from 4: the run, its seal, 'delete' or 'replace', the address of its new copy if it
-- has one, then commands, each its length followed by its words. Returns 0 if the run has changed.
function operations.swap()
  local run, copy = ARGV[4], ARGV[7]
  if not unchanged(run, cjson.decode(ARGV[5])) then return 0 end
  -- A copy that has waited too long may be deleted at any moment.
  if copy ~= '' and tonumber(redis.call('ZSCORE', K.litter, copy) or 0) < now / 1000 + 60 then return 0 end
  if ARGV[6] == 'delete' then
    drop_letters(run)
    forget(run)
  else
    local kept = redis.call('HMGET', K.run .. run, 'fingerprint', 'definition')
    hollow(run)
    redis.call('UNLINK', K.run .. run)
    if kept[1] then redis.call('HSET', K.run .. run, 'fingerprint', kept[1]) end
    if kept[2] then redis.call('HSET', K.run .. run, 'definition', kept[2]) end
    if copy ~= '' then
      redis.call('HSET', K.run .. run, 'archive', copy)
      redis.call('ZREM', K.litter, copy)
    end
  end
  local at = 8
  while at <= #ARGV do
    local last = at + ARGV[at]
    if ARGV[at + 1] == 'journal' then put_journal(run, unpack(ARGV, at + 2, last))
    else redis.call(unpack(ARGV, at + 1, last)) end
    at = last + 1
  end
end

return operations[ARGV[3]]() or 1
