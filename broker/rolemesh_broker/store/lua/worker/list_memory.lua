#!lua flags=allow-oom
-- List a shelf's live items, if they have changed.
-- ARGV: shelf, lifetime, the version that the caller knows.
-- Returns nothing if that is current; else the version, and each item's id and stamp.
--include memory_items

drop_expired()
local version = redis.call('HGET', items, 'version') or '0'
if version == ARGV[3] then return false end
return {version, redis.call('ZRANGE', order, 0, -1, 'WITHSCORES')}
