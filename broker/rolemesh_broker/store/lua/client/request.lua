#!lua flags=allow-oom
-- Ask the orchestrator for something. A cancellation takes hold at once, with or without an orchestrator.
-- ARGV: the event's kind and body, and the run if it is a cancellation.
-- Returns whether a leader is there to answer. Without one, only a cancellation is posted.
--include common

if ARGV[3] ~= '' then redis.call('SADD', K.cancelling, ARGV[3]) end
local led = has_leader()
if led or ARGV[3] ~= '' then post(ARGV[1], ARGV[2]) end
return led
