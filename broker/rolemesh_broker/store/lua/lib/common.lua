-- The store's clock in milliseconds, and the way into the inbox.

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

-- Any further fields say whose a large event is, so that the leader need not read it to find out.
local function post(kind, body, ...)
  if #body > INLINE_BYTES then
    local parcel = redis.call('HINCRBY', K.large_bodies, 'count', 1)
    redis.call('HSET', K.large_bodies, parcel, body)
    redis.call('XADD', K.inbox, '*', 'kind', kind, 'parcel', parcel, ...)
  else
    redis.call('XADD', K.inbox, '*', 'kind', kind, 'body', body)
  end
end

local function post_returned(offer, reason)
  post('returned', cjson.encode({offer = offer, reason = reason}))
end

local function has_leader()
  return tonumber(redis.call('HGET', K.leader, 'until') or 0) > now
end

local function unfinished_runs()
  local count = 0
  for _, status in ipairs({'queued', 'running', 'waiting'}) do count = count + redis.call('ZCARD', K.runs_in .. status) end
  return count
end

local function list_submitted(run, when, stream)
  redis.call('ZADD', K.runs, when, run)
  redis.call('ZADD', K.runs_in .. 'queued', when, run)
  redis.call('XADD', stream, '*', 'kind', 'submitted', 'body', cjson.encode({run_id = run}))
end
