#!lua flags=allow-oom
-- Make every worker wait before it calls a model whose provider has answered 429.
-- A call that was in flight when the hold began extends the hold only if its provider names a later time.
-- ARGV: model, and the wait in ms if the provider named one. Returns the number of holds since the model last answered.
--include common

local key = K.hold .. ARGV[1]
local stored = redis.call('HMGET', key, 'until', 'strikes')
local ends, holds = tonumber(stored[1]) or 0, tonumber(stored[2]) or 0
local wait = tonumber(ARGV[2])
if ends <= now then
  holds = holds + 1
  wait = math.max(100, wait or math.min(500 * 2 ^ holds, 30000))
end
ends = math.max(ends, now + (wait or 0))
redis.call('HSET', key, 'until', ends, 'strikes', holds)
redis.call('PEXPIRE', key, ends - now + 60000)
return holds
