#!lua flags=allow-oom
-- Become the leader, stay it, or resign. Each term has a higher epoch, which fences out the commits of earlier ones.
-- ARGV: orchestrator, its epoch (0 to begin a term), lifetime in ms (0 to resign), the longest gap between renewals
-- that still counts as steady contact, the data format.
-- Returns the epoch, or 0 if another orchestrator leads.
--include common

local id, epoch, seen = unpack(redis.call('HMGET', K.leader, 'id', 'epoch', 'seen'))
if ARGV[2] == '0' then
  if id ~= ARGV[1] and has_leader() then return 0 end
  epoch, seen = redis.call('HINCRBY', K.leader, 'epoch', 1), 0
  redis.call('HSET', K.leader, 'id', ARGV[1], 'commit', 0)
  redis.call('SET', K.format, ARGV[5], 'NX')
elseif id ~= ARGV[1] or epoch ~= ARGV[2] then
  return 0
end
if now - seen > tonumber(ARGV[4]) then redis.call('HSET', K.leader, 'steady', now) end
redis.call('HSET', K.leader, 'until', now + ARGV[3], 'seen', now)
return tonumber(epoch)
