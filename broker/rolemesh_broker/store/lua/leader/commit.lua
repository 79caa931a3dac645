#!lua flags=allow-oom
-- Commit one batch atomically. A full Redis still accepts commits, so that accepted runs can end.
-- ARGV: orchestrator, epoch, commit number, then the operations, each as its length followed by its words.
-- An operation is a Redis command or one of the functions below.
-- Returns the time and the earliest timer. A former leader, or a commit out of sequence, gets nil and writes nothing.
--include common
--include pieces
--include markers
--include usage

local id, epoch, number = unpack(redis.call('HMGET', K.leader, 'id', 'epoch', 'commit'))
if id ~= ARGV[1] or epoch ~= ARGV[2] or number + 1 ~= tonumber(ARGV[3]) then return false end
redis.call('HSET', K.leader, 'commit', ARGV[3])

local operations = {post = post, own_journal = own_journal, close_invalid_message = close_invalid_message}

-- A lost message is harmless, so an error in a queue must not stop the commit.
function operations.publish(role, ...)
  redis.pcall('LPUSH', K.queue .. role, ...)
end

function operations.withdraw(role, offer)
  if redis.call('HDEL', K.offers .. role, offer) == 1 then post_returned(offer, 'withdrawn') end
end

function operations.continue(role, offer, channel, envelope)
  if redis.call('PUBLISH', K.continuations .. channel, envelope) == 0 then operations.withdraw(role, offer) end
end

function operations.stop(worker, offer)
  if redis.call('SISMEMBER', K.leases .. worker, offer) == 1 then redis.call('SADD', K.stops .. worker, offer) end
end

-- If the worker has already replied, its reply comes before this event in the inbox, and wins.
function operations.revoke(worker, offer)
  operations.stop(worker, offer)
  redis.call('SREM', K.leases .. worker, offer)
  post('lost', cjson.encode({offer = offer, worker = worker, died = false}))
end

-- A run has one score in all lists, so that it keeps its position when it moves to the history database.
function operations.list_by_status(status, run, submitted_at)
  redis.call('ZADD', K.runs_in .. status, redis.call('ZSCORE', K.runs, run) or submitted_at, run)
end

function operations.count_usage(payer, usage)
  count_usage(cjson.decode(payer), cjson.decode(usage))
end

function operations.discard_fork(fork)
  redis.call('UNLINK', K.forking .. fork)
  -- The pieces of a fork expire only until it is finished.
  if redis.call('TTL', K.pieces .. fork) > 0 then redis.call('UNLINK', K.pieces .. fork) end
end

function operations.trigger(run, workflow, origin, max_backlog, most, retention, ...)
  if redis.call('EXISTS', K.run .. run) == 1 or marker_of(run) then return end
  local triggered, source = 0, 'a schedule'
  if origin ~= '' then
    triggered, source = redis.call('INCR', K.triggered_runs .. origin), 'an event of run ' .. origin
    redis.call('PEXPIRE', K.triggered_runs .. origin, retention)
  end
  local refusal = (triggered > tonumber(most) and 'the events of run ' .. origin .. ' have set off ' .. most .. ' runs')
    or (not backlog_takes(run, 1, tonumber(max_backlog)) and 'the backlog is at max_backlog')
  if refusal then
    local cause = source .. ' did not start workflow ' .. workflow .. ', as ' .. refusal
    return post('rejected', cjson.encode({role = '', cause = cause, text = select(4, ...)}))
  end
  redis.call('HSET', K.run .. run, ...)
  enqueue_run(run, now / 1000, K.inbox)
end

local function start_turn(thread, run)
  local turn = {run_id = run, handover = redis.call('GET', K.handover .. thread) or nil}
  local open = redis.call('ZRANGE', K.questions .. thread, 0, 7, 'WITHSCORES')
  for at = 1, #open, 2 do
    turn.questions = turn.questions or {}
    table.insert(turn.questions, {open[at], tonumber(open[at + 1])})
  end
  post('turn', cjson.encode(turn))
end

-- A submission's time comes from the same clock, so the two can be compared.
function operations.open_question(thread, id)
  redis.call('ZADD', K.questions .. thread, now, id)
end

function operations.join_thread(thread, run)
  if redis.call('RPUSH', K.thread .. thread, run) == 1 then start_turn(thread, run) end
end

function operations.leave_thread(thread, run)
  local first = redis.call('LINDEX', K.thread .. thread, 0)
  redis.call('LREM', K.thread .. thread, 1, run)
  local next_run = first == run and redis.call('LINDEX', K.thread .. thread, 0)
  if next_run then start_turn(thread, next_run) end
end

function operations.add_turn(thread, run, turn, kept, lifetime)
  local key = K.turns .. thread
  local number = tonumber(redis.call('HGET', key, 'n:' .. run)) or redis.call('HINCRBY', key, 'count', 1)
  redis.call('HSETNX', key, 'origin', run)
  redis.call('HSET', key, 't:' .. number, turn, 'k:' .. number, run, 'n:' .. run, number)
  for old = (redis.call('HGET', key, 'dropped') or 0) + 1, number - kept do
    redis.call('HDEL', key, 't:' .. old, 'k:' .. old, 'n:' .. redis.call('HGET', key, 'k:' .. old))
    redis.call('HSET', key, 'dropped', old)
  end
  redis.call('PEXPIRE', key, lifetime)
end

function operations.set_webhooks(lifetime, ...)
  for _, name in ipairs(redis.call('SMEMBERS', K.webhooks)) do
    redis.call('PEXPIRE', K.outbox .. name, lifetime)
  end
  redis.call('DEL', K.webhooks)
  for _, name in ipairs({...}) do
    redis.call('SADD', K.webhooks, name)
    redis.call('PERSIST', K.outbox .. name)
  end
end

function operations.trim_invalid_messages(most)
  for _, id in ipairs(redis.call('ZRANGE', K.invalid_message_index, 0, -most - 1)) do close_invalid_message(id) end
end

local at = 4
while at <= #ARGV do
  local last = at + ARGV[at]
  local operation = operations[ARGV[at + 1]]
  if operation then operation(unpack(ARGV, at + 2, last)) else redis.call(unpack(ARGV, at + 1, last)) end
  at = last + 1
end
return {now, redis.call('ZRANGE', K.timers, 0, 0, 'WITHSCORES')[2]}
