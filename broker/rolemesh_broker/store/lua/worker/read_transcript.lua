#!lua flags=no-writes
-- A thread's summary, and the turns after it.
-- ARGV: thread, the name of a summary.
-- Returns the number of the last turn, the thread's origin, the summary as JSON, then each turn.

local key = K.turns .. ARGV[1]
local head = redis.call('HMGET', key, 'count', 'dropped', 'origin', 'c:' .. ARGV[2], 's:' .. ARGV[2])
local count = tonumber(head[1] or 0)
local found = {count, head[3] or '', head[5] or '""'}
for number = math.max(head[2] or 0, head[4] or 0) + 1, count do
  found[#found + 1] = redis.call('HGET', key, 't:' .. number)
end
return found
