#!lua flags=no-writes
-- Read a thread's summary and the turns after it. ARGV: thread, and the name of the summary.
-- Returns the number of the last turn, the thread's origin, the summary as JSON, then each turn.

local key = K.turns .. ARGV[1]
local count, dropped, origin, covered, summary =
  unpack(redis.call('HMGET', key, 'count', 'dropped', 'origin', 'c:' .. ARGV[2], 's:' .. ARGV[2]))
local found = {tonumber(count or 0), origin or '', summary or '""'}
for number = math.max(dropped or 0, covered or 0) + 1, found[1] do
  found[#found + 1] = redis.call('HGET', key, 't:' .. number)
end
return found
