#!lua flags=allow-oom
-- List the unexpired items of a memory scope. ARGV: scope, lifetime, and the version that the caller knows.
-- Returns nil if that version is current. Otherwise it returns the version, and each item's id and timestamp.
--include memory_items

drop_expired()
local version = redis.call('HGET', items, 'version') or '0'
if version == ARGV[3] then return false end
return {version, redis.call('ZRANGE', order, 0, -1, 'WITHSCORES')}
