-- These functions maintain the items of one memory scope. ARGV starts with the scope and an item's lifetime in ms.

local items, order, lifetime = K.memories .. ARGV[1], K.memory_order .. ARGV[1], ARGV[2]
local time = redis.call('TIME')
local microseconds = time[1] * 1000000 + time[2]

-- The version always grows, even if the clock goes back, so it also serves as the items' order.
local function new_version()
  local version = string.format('%.0f', math.max(microseconds, (redis.call('HGET', items, 'version') or 0) + 1))
  redis.call('HSET', items, 'version', version)
  return version
end

local function drop(names)
  local dropped = 0
  for _, name in ipairs(names) do
    dropped = dropped + redis.call('ZREM', order, name)
    redis.call('HDEL', items, 'i:' .. name, 'v:' .. name)
  end
  if redis.call('EXISTS', order) == 0 then redis.call('DEL', items) elseif dropped > 0 then new_version() end
  return dropped
end

local function drop_expired()
  drop(redis.call('ZRANGEBYSCORE', order, '-inf', string.format('%.0f', microseconds - lifetime * 1000)))
end
