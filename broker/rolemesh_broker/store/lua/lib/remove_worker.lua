-- Remove a worker, end each of its leases through `tell`, and give back its slots.

local function retire(worker, tell)
  local leases = redis.call('SMEMBERS', K.leases .. worker)
  for _, offer in ipairs(leases) do tell(offer, #leases) end
  for _, needs in ipairs(redis.call('HVALS', K.slots .. worker)) do release(cjson.decode(needs)) end
  for _, offer in ipairs(redis.call('SMEMBERS', K.calling .. worker)) do forfeit_calls(worker, offer) end
  local info = redis.call('HGET', K.worker_info, worker)
  if info then redis.call('SREM', K.crew .. cjson.decode(info).role, worker) end
  redis.call('HDEL', K.worker_info, worker)
  redis.call('ZREM', K.workers, worker)
  redis.call('DEL', K.leases .. worker, K.slots .. worker, K.stops .. worker, K.undos .. worker)
  post('nudge', '{}')
end
