#!lua flags=allow-oom
-- A provider has answered 429: make every worker wait with this model.
-- The calls that were under way when the wait began do not lengthen it, unless they name a later time.
-- ARGV: model, and the wait in ms that the provider asked for, if it did.
-- Returns the number of waits since the model last answered.
--include common

local key = K.hold .. ARGV[1]
local ends, strikes = unpack(redis.call('HMGET', key, 'until', 'strikes'))
ends, strikes = tonumber(ends) or 0, tonumber(strikes) or 0
local wait = tonumber(ARGV[2])
if ends <= now then
  strikes = strikes + 1
  wait = math.max(100, wait or math.min(500 * 2 ^ strikes, 30000))
end
ends = math.max(ends, now + (wait or 0))
redis.call('HSET', key, 'until', ends, 'strikes', strikes)
redis.call('PEXPIRE', key, ends - now + 60000)
return strikes
