#!lua flags=allow-oom
-- Do one of the archive's writes. A full Redis accepts them, because they free memory.
-- ARGV: orchestrator, epoch, the name of an operation below, and its arguments. Returns nil to a former leader.
--include common
--include rewrite

if not is_leader(ARGV[1], ARGV[2]) then return false end

local operations = {}

function operations.command(...) redis.call(...) end

function operations.wake() post('nudge', '{}') end

function operations.clear_due(run, seen_at)
  if tonumber(redis.call('ZSCORE', K.due, run) or 0) <= tonumber(seen_at) then redis.call('ZREM', K.due, run) end
end

function operations.respond(request, request_id, response)
  redis.call('LREM', K.admin_requests, 1, request)
  redis.call('RPUSH', K.answer .. request_id, response)
  redis.call('EXPIRE', K.answer .. request_id, 120)
end

-- Mark as due the runs that ended by `ended_by`, starting where the scan with this name stopped.
function operations.collect(scan, ended_by)
  local from = '(' .. (redis.call('HGET', K.scan_positions, scan) or 0)
  local page = redis.call('ZRANGE', K.expiry, from, ended_by, 'BYSCORE', 'LIMIT', 0, 2000, 'WITHSCORES')
  if #page == 0 then return end
  for _, run in ipairs(redis.call('ZRANGE', K.expiry, from, page[#page], 'BYSCORE')) do
    redis.call('ZADD', K.due, now / 1000, run)
  end
  redis.call('HSET', K.scan_positions, scan, page[#page])
end

-- Compare the run, its children and its forks with how they were read. Every change alters a head or extends a history.
local function unchanged(run, expected)
  if (redis.call('HGET', K.run .. run, 'archive') or '') ~= expected.archive
    or redis.call('SCARD', K.children .. run) ~= expected.children
    or redis.call('SCARD', K.dead_letters_of_run .. run) ~= expected.letters then return false end
  for _, each in ipairs(expected.runs) do
    local id, head_digest, history_length = unpack(each)
    if redis.sha1hex(redis.call('HGET', K.run .. id, 'head') or '') ~= head_digest
      or redis.call('LLEN', K.history .. id) ~= history_length then return false end
  end
  return true
end

-- Append words to the run's rewrite, which has `length` words so far.
function operations.stage(run, length, ...)
  local list = K.rewrite .. run
  if redis.call('SISMEMBER', K.rewriting, run) == 1 then return 0 end
  if length == '0' then redis.call('UNLINK', list) end
  redis.call('RPUSH', list, ...)
  redis.call('EXPIRE', list, 600)
end

-- Begin a staged rewrite (see StagedRewrite for the arguments). If the run has changed, drop the rewrite and return 0.
function operations.begin(run, expected, length, address)
  local list = K.rewrite .. run
  if redis.call('SISMEMBER', K.rewriting, run) == 1 then return 0 end
  -- A new copy is listed as an orphaned file until its rewrite begins. One that may soon be deleted cannot be used.
  local stale = address ~= '' and tonumber(redis.call('ZSCORE', K.orphaned_files, address) or 0) < now / 1000 + 60
  if stale or redis.call('LLEN', list) ~= tonumber(length) or not unchanged(run, cjson.decode(expected)) then
    redis.call('UNLINK', list)
    return 0
  end
  redis.call('ZREM', K.orphaned_files, address)
  redis.call('PERSIST', list)
  redis.call('SADD', K.rewriting, run)
  advance(run)
end

-- Continue one of the rewrites that have begun.
function operations.advance()
  local run = redis.call('SRANDMEMBER', K.rewriting)
  if run then advance(run) end
end

return operations[ARGV[3]](unpack(ARGV, 4)) or 1
