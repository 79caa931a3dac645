#!lua
-- Accept runs of one workflow: all of them, or none. Safe to apply twice. A full store refuses the whole script.
-- ARGV: workflow, default backlog limit, the field and JSON of the metadata, then five values for each run:
-- id, fingerprint, head, and the field and JSON of its input.
-- Returns {'ok'}, {'conflict', id}, {'backlog', limit} or {'unknown', the catalogue}.
--include common

local fresh = {}
for at = 5, #ARGV, 5 do
  local fingerprint, head = unpack(redis.call('HMGET', K.run .. ARGV[at], 'fingerprint', 'head'))
  if not head then
    fresh[#fresh + 1] = at
  elseif fingerprint ~= ARGV[at + 1] then
    return {'conflict', ARGV[at]}
  end
end
if #fresh == 0 then return {'ok'} end

local limit, stored = tonumber(ARGV[2]), redis.call('GET', K.catalogue)
if stored then
  local catalogue, known = cjson.decode(stored), false
  for _, workflow in ipairs(catalogue.workflows) do known = known or workflow == ARGV[1] end
  -- With no leader, the catalogue may be older than the mesh.yaml of the next one.
  if not known and has_leader() then return {'unknown', stored} end
  limit = catalogue.max_backlog
end
local unfinished = #fresh
for _, status in ipairs({'queued', 'running', 'waiting'}) do
  unfinished = unfinished + redis.call('ZCARD', K.runs_in .. status)
end
if unfinished > limit then return {'backlog', limit} end

for order, at in ipairs(fresh) do
  local run, when = ARGV[at], time[1] + (time[2] + order) / 1000000
  redis.call('HSET', K.run .. run, 'fingerprint', ARGV[at + 1], 'head', ARGV[at + 2], ARGV[at + 3], ARGV[at + 4])
  if ARGV[3] ~= '' then redis.call('HSET', K.run .. run, ARGV[3], ARGV[4]) end
  redis.call('ZADD', K.runs, when, run)
  redis.call('ZADD', K.runs_in .. 'queued', when, run)
  post('submitted', cjson.encode({run_id = run}))
end
return {'ok'}
