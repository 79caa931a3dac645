#!lua flags=allow-oom
-- Remove the workers whose leases have expired, and list the live ones. After an outage of Redis every lease looks
-- expired, so nothing is removed until the leader has been in steady contact for a grace period.
-- ARGV: orchestrator, epoch, grace in ms, the longest gap between renewals that counts as steady.
-- Returns the time, the live workers, the paused roles and the removed workers, or nil to a former leader.
--include common
--include limits
--include calls
--include remove_worker

local id, epoch, seen, steady = unpack(redis.call('HMGET', K.leader, 'id', 'epoch', 'seen', 'steady'))
if id ~= ARGV[1] or epoch ~= ARGV[2] then return false end

local dead = {}
if now - seen <= tonumber(ARGV[4]) and now - steady >= tonumber(ARGV[3]) then
  dead = redis.call('ZRANGE', K.workers, '-inf', now, 'BYSCORE')
  for _, worker in ipairs(dead) do
    remove_worker(worker, function(offer, held)
      post('lost', cjson.encode({offer = offer, worker = worker, died = true, alone = held == 1}))
    end)
  end
  save_buckets()
end

local live = {}
for index, worker in ipairs(redis.call('ZRANGE', K.workers, '(' .. now, '+inf', 'BYSCORE')) do
  live[index] = redis.call('HGET', K.worker_info, worker)
end
return {now, live, redis.call('SMEMBERS', K.paused), dead}
