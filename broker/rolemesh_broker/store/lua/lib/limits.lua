-- These functions enforce cluster-wide limits with token buckets. A request takes all of its needs or none.
--
-- A need has `bucket`, `tokens` and its limit's caps (see store/limits.py), with rates per millisecond. Under day_usd,
-- a model call's need also has `usd`, the most that the call can cost.
-- A bucket stores each rate's level and refill time, the day's totals, the slots in use, the money that calls in flight
-- have reserved, the tokens taken in each recent second, and the call that is first in line.
--
-- A model call's need is a ceiling, and most calls use far less. The minute and the day are charged the whole ceiling,
-- so their caps hold whatever the call uses. The rate is charged only the share that recent calls have used. Otherwise,
-- calls that fit in the minute would run one at a time.

local DAY = 86400000
local SLOT_WAIT = 250
local IN_LINE_WAIT = 10
local FIRST_PLACE_LIFETIME = 500
-- After a pause, the first calls take longest to reach the provider. A late refill keeps the next from catching up.
local COLD_START = 250
-- The weight of the latest call in a bucket's used_share.
local SMOOTHING = 0.2

local FIELDS = {'requests', 'requests_at', 'tokens', 'tokens_at', 'day', 'day_requests', 'day_tokens', 'day_usd', 'slots',
  'first_arrived', 'first_until', 'first', 'seconds', 'used_share', 'reserved_usd'}
local TEXT_FIELDS = {first = true, seconds = true}
-- The sliding window is one minute, plus two seconds for a request to reach the provider.
local WINDOW = 62
local second = math.floor(now / 1000)
local buckets = {}

local function refill(bucket, name, rate, burst)
  if not rate then return end
  local level, at = bucket[name], bucket[name .. '_at']
  if not level or math.max(0, burst - level) / rate + COLD_START < now - at then
    bucket[name], bucket[name .. '_at'], bucket[name .. '_cold'] = burst, now, true
  else
    bucket[name] = math.max(level, math.min(burst, level + math.max(0, now - at) * rate))
    bucket[name .. '_at'] = math.max(now, at)
  end
end

local function bucket_of(need)
  local bucket = buckets[need.bucket]
  if not bucket then
    bucket = {need = need}
    for index, value in ipairs(redis.call('HMGET', K.limit .. need.bucket, unpack(FIELDS))) do
      bucket[FIELDS[index]] = TEXT_FIELDS[FIELDS[index]] and value or tonumber(value)
    end
    bucket.recent = {}
    for at, tokens in string.gmatch(bucket.seconds or '', '(%d+)=(%S+)') do
      if at + WINDOW > second then bucket.recent[tonumber(at)] = tonumber(tokens) end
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

-- A bucket may go into debt. Without this window, one minute could use its quota plus one large request.
local function window_wait(bucket, need)
  if not need.minute_tokens then return 0 end
  local excess = need.tokens - need.minute_tokens
  for _, tokens in pairs(bucket.recent) do excess = excess + tokens end
  if excess <= 0 then return 0 end
  for at = second - WINDOW + 1, second do
    excess = excess - (bucket.recent[at] or 0)
    if excess <= 0 then return (at + WINDOW) * 1000 - now end
  end
  return WINDOW * 1000
end

local function paced_tokens(bucket, need)
  return need.ceiling and math.ceil(need.tokens * (bucket.used_share or 1)) or need.tokens
end

local function token_wait(bucket, need)
  local wait = math.max(
    rate_wait(bucket, 'tokens', need.token_rate, math.min(paced_tokens(bucket, need), need.token_burst or 0)),
    window_wait(bucket, need))
  -- A call in flight may return unused tokens at any moment, so look again soon.
  return need.ceiling and bucket.slots > 0 and math.min(wait, SLOT_WAIT) or wait
end

local function exceeds_day_usd(bucket, need, reserved)
  return need.usd and bucket.day_usd + (reserved or 0) + need.usd > need.day_usd + 1e-12
end

local function is_behind(bucket, caller, arrived)
  return (bucket.first_until or 0) > now and bucket.first ~= caller and bucket.first_arrived <= (arrived or now)
end

-- Returns the milliseconds until the need might fit, or 0 if it fits now. A need above the burst leaves a debt.
local function wait_for(need, caller, arrived)
  local bucket = bucket_of(need)
  if (need.day_requests and bucket.day_requests >= need.day_requests)
      or (need.day_tokens and bucket.day_tokens + math.max(1, need.tokens) > need.day_tokens)
      or (need.day_usd and bucket.day_usd >= need.day_usd) or exceeds_day_usd(bucket, need) then
    return DAY - now % DAY
  end
  return math.max(
    rate_wait(bucket, 'requests', need.request_rate, 1),
    token_wait(bucket, need),
    (need.concurrency and bucket.slots >= need.concurrency) and SLOT_WAIT or 0,
    exceeds_day_usd(bucket, need, bucket.reserved_usd) and SLOT_WAIT or 0,
    is_behind(bucket, caller, arrived) and IN_LINE_WAIT or 0)
end

-- Returns the longest wait among a call's needs. The oldest call that a bucket refuses stays first in line for as long
-- as it keeps asking, so that smaller calls cannot starve it.
local function wait_in_line(needs, caller, arrived)
  local longest = 0
  for _, need in ipairs(needs) do
    local bucket, wait = bucket_of(need), wait_for(need, caller, arrived)
    if wait > 0 and not is_behind(bucket, caller, arrived) then
      bucket.first, bucket.first_arrived, bucket.first_until = caller, arrived, now + FIRST_PLACE_LIFETIME
      bucket.changed = true
    elseif wait == 0 and bucket.first == caller then
      bucket.first_until, bucket.changed = 0, true
    end
    longest = math.max(longest, wait)
  end
  return longest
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
    if need.token_rate then
      need.paced = paced_tokens(bucket, need)
      spend(bucket, 'tokens', need.paced)
      bucket.recent[second] = (bucket.recent[second] or 0) + need.tokens
      need.second = second
    end
    bucket.day_requests, bucket.day_tokens = bucket.day_requests + 1, bucket.day_tokens + need.tokens
    if need.usd then bucket.reserved_usd = (bucket.reserved_usd or 0) + need.usd end
    need.day = bucket.day
    bucket.slots = bucket.slots + 1
    bucket.changed = true
  end
end

-- Free the slots and correct the totals. If `tokens` is nil, the reserved tokens count as used.
local function release(needs, tokens, usd)
  for _, need in ipairs(needs) do
    local bucket = bucket_of(need)
    local extra = (tokens or need.tokens) - need.tokens
    if need.token_rate and bucket.tokens then
      -- Unused tokens are returned even above the burst. Otherwise, high estimates would waste the quota.
      local paced, used = need.paced or need.tokens, need.tokens + extra
      bucket.tokens = math.min(need.token_burst + paced, bucket.tokens + paced - used)
      if need.ceiling and used > 0 then
        local share = math.min(1, used / need.tokens)
        bucket.used_share = share * SMOOTHING + (bucket.used_share or share) * (1 - SMOOTHING)
      end
      local at = extra > 0 and second or need.second
      if extra > 0 or bucket.recent[at] then bucket.recent[at] = (bucket.recent[at] or 0) + extra end
    end
    if need.day == bucket.day or extra > 0 then bucket.day_tokens = bucket.day_tokens + extra end
    bucket.day_usd = bucket.day_usd + (usd or 0)
    bucket.slots = math.max(0, bucket.slots - 1)
    bucket.changed = true
    if need.usd then bucket.reserved_usd = bucket.slots > 0 and (bucket.reserved_usd or 0) - need.usd or 0 end
  end
end

local function save_buckets()
  for name, bucket in pairs(buckets) do
    if bucket.changed then
      local key, need, fields = K.limit .. name, bucket.need, {}
      local seconds = {}
      for at, tokens in pairs(bucket.recent) do seconds[#seconds + 1] = at .. '=' .. tokens end
      bucket.seconds = table.concat(seconds, ' ')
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
          #seconds > 0 and WINDOW * 1000 or 0,
          (need.day_requests or need.day_tokens or need.day_usd) and DAY - now % DAY or 0)
        redis.call('PEXPIRE', key, math.min(idle, 3650 * DAY) + 1000)
      end
    end
  end
end
