-- Remove a worker, call `end_lease` for each of its leases, and free its slots and reservations.

local function remove_worker(worker, end_lease)
  local leases = redis.call('SMEMBERS', K.leases .. worker)
  for _, offer in ipairs(leases) do end_lease(offer, #leases) end
  for _, needs in ipairs(redis.call('HVALS', K.slots .. worker)) do release(cjson.decode(needs)) end
  for _, offer in ipairs(redis.call('SMEMBERS', K.calling .. worker)) do forfeit_calls(worker, offer) end
  local info = redis.call('HGET', K.worker_info, worker)
  if info then redis.call('SREM', K.role_workers .. cjson.decode(info).role, worker) end
  redis.call('HDEL', K.worker_info, worker)
  redis.call('ZREM', K.workers, worker)
  redis.call('DEL', K.leases .. worker, K.slots .. worker, K.stops .. worker, K.undos .. worker)
  post('nudge', '{}')
end
