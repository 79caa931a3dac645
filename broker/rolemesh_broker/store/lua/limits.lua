-- Cluster-wide limits. A request takes all of its needs or none.
--
-- A need: bucket, tokens, and whichever of these caps its limit has: request_rate and token_rate (a millisecond),
-- request_burst, token_burst, day_requests, day_tokens, day_usd, concurrency.
-- A bucket: the level of each rate and the time from which it refills, the day's totals, and the slots in use.

local DAY = 86400000
local SLOT_WAIT = 250
-- The first calls after a pause are the slowest to arrive. Refilling late keeps them from bunching with the next.
local COLD_START = 250

local FIELDS = {'requests', 'requests_at', 'tokens', 'tokens_at', 'day', 'day_requests', 'day_tokens', 'day_usd', 'slots'}
local buckets = {}

local function refill(bucket, name, rate, burst)
  if not rate then return end
  local level, at = bucket[name], bucket[name .. '_at']
  if not level or (burst - level) / rate + COLD_START < now - at then
    bucket[name], bucket[name .. '_at'], bucket[name .. '_cold'] = burst, now, true
  else
    bucket[name], bucket[name .. '_at'] = math.min(burst, level + math.max(0, now - at) * rate), math.max(now, at)
  end
end

local function bucket_of(need)
  local bucket = buckets[need.bucket]
  if not bucket then
    bucket = {need = need}
    for index, value in ipairs(redis.call('HMGET', K.limit .. need.bucket, unpack(FIELDS))) do
      bucket[FIELDS[index]] = tonumber(value)
    end
    refill(bucket, 'requests', need.request_rate, need.request_burst)
    refill(bucket, 'tokens', need.token_rate, need.token_burst)
    local today = math.floor(now / DAY)
    if bucket.day ~= today then
      bucket.day, bucket.day_requests, bucket.day_tokens, bucket.day_usd = today, 0, 0, 0
    end
    bucket.slots = bucket.slots or 0
    buckets[need.bucket] = bucket
  end
  return bucket
end

local function rate_wait(bucket, name, rate, wanted)
  if not rate or not bucket[name] or bucket[name] >= wanted then return 0 end
  return bucket[name .. '_at'] - now + math.ceil((wanted - bucket[name]) / rate)
end

-- Milliseconds until the need might fit; 0 if it fits now. More tokens than the burst run on debt.
local function wait_for(need)
  local bucket = bucket_of(need)
  if (need.day_requests and bucket.day_requests >= need.day_requests)
      or (need.day_tokens and bucket.day_tokens + math.max(1, need.tokens) > need.day_tokens)
      or (need.day_usd and bucket.day_usd >= need.day_usd) then
    return DAY - now % DAY
  end
  return math.max(
    rate_wait(bucket, 'requests', need.request_rate, 1),
    rate_wait(bucket, 'tokens', need.token_rate, math.min(need.tokens, need.token_burst or 0)),
    (need.concurrency and bucket.slots >= need.concurrency) and SLOT_WAIT or 0)
end

local function spend(bucket, name, amount)
  if not bucket[name] then return end
  bucket[name] = bucket[name] - amount
  if bucket[name .. '_cold'] and amount > 0 then
    bucket[name .. '_at'], bucket[name .. '_cold'] = now + COLD_START, false
  end
end

local function take(needs)
  for _, need in ipairs(needs) do
    local bucket = bucket_of(need)
    if need.request_rate then spend(bucket, 'requests', 1) end
    if need.token_rate then spend(bucket, 'tokens', need.tokens) end
    bucket.day_requests, bucket.day_tokens = bucket.day_requests + 1, bucket.day_tokens + need.tokens
    bucket.slots, bucket.changed, need.day = bucket.slots + 1, true, bucket.day
  end
end

-- With no count of the tokens used, the reservation stands.
local function release(needs, tokens, usd)
  for _, need in ipairs(needs) do
    local bucket, extra = bucket_of(need), tokens and tokens - need.tokens or 0
    if need.token_rate and bucket.tokens then bucket.tokens = math.min(need.token_burst, bucket.tokens - extra) end
    if need.day == bucket.day or extra > 0 then bucket.day_tokens = bucket.day_tokens + extra end
    bucket.day_usd, bucket.slots, bucket.changed = bucket.day_usd + (usd or 0), math.max(0, bucket.slots - 1), true
  end
end

local function save_buckets()
  for name, bucket in pairs(buckets) do
    if bucket.changed then
      local key, need, fields = K.limit .. name, bucket.need, {}
      for _, field in ipairs(FIELDS) do
        if bucket[field] then fields[#fields + 1], fields[#fields + 2] = field, bucket[field] end
      end
      redis.call('HSET', key, unpack(fields))
      if bucket.slots > 0 then
        redis.call('PERSIST', key)
      else
        local idle = math.max(
          rate_wait(bucket, 'requests', need.request_rate, need.request_burst),
          rate_wait(bucket, 'tokens', need.token_rate, need.token_burst),
          (need.day_requests or need.day_tokens or need.day_usd) and DAY - now % DAY or 0)
        redis.call('PEXPIRE', key, math.min(idle, 3650 * DAY) + 1000)
      end
    end
  end
end
