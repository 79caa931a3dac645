-- Commands of a rewrite that reach what a run has left outside its own keys.
-- Each checks that the thing is still as it was read, because other runs go on meanwhile.

local erase = {}

-- A summary cannot be corrected, so those that cover turn `number` are built again from the turns that are kept.
-- The new origin makes the store refuse a summary that a worker is writing from what it read before.
local function drop_summaries(key, number)
  for _, field in ipairs(redis.call('HKEYS', key)) do
    local name = string.match(field, '^c:(.*)')
    if name and tonumber(redis.call('HGET', key, field)) >= number then redis.call('HDEL', key, field, 's:' .. name) end
  end
  redis.call('HSET', key, 'origin', redis.sha1hex(redis.call('HGET', key, 'origin') .. now))
end

-- Replace a run's turn, or remove it if `turn` is empty. Later turns then move down, as their numbers have no gaps.
function erase.turn(thread, name, turn)
  local key = K.turns .. thread
  local number, count, dropped = unpack(redis.call('HMGET', key, 'n:' .. name, 'count', 'dropped'))
  if not number then -- It may be one of those that only the summaries still hold.
    if dropped then drop_summaries(key, 1) end
    return
  end
  drop_summaries(key, tonumber(number))
  if turn ~= '' then
    redis.call('HSET', key, 't:' .. number, turn)
    return
  end
  for place = tonumber(number), count - 1 do
    local later, run = unpack(redis.call('HMGET', key, 't:' .. (place + 1), 'k:' .. (place + 1)))
    redis.call('HSET', key, 't:' .. place, later, 'k:' .. place, run, 'n:' .. run, place)
    allowance = allowance - 2 - #later / 1024
  end
  redis.call('HDEL', key, 't:' .. count, 'k:' .. count, 'n:' .. name)
  if redis.call('HINCRBY', key, 'count', -1) == 0 then redis.call('UNLINK', key) end
end

-- Remove an item of memory with its vector, and put `item` in its place unless that is empty.
-- Workers notice the shelf's new version and the item's new stamp before they search again.
function erase.item(shelf, id, was, new_id, item)
  local items, order = K.memories .. shelf, K.memory_order .. shelf
  if redis.call('HGET', items, 'i:' .. id) ~= was then return end
  local stamp = redis.call('ZSCORE', order, id)
  if item ~= '' and stamp then -- First, so that `order` never becomes empty and loses its expiry.
    redis.call('HSET', items, 'i:' .. new_id, item, 'v:' .. new_id, '')
    redis.call('ZADD', order, string.format('%.0f', stamp + 1), new_id)
  end
  if item == '' or new_id ~= id then
    redis.call('HDEL', items, 'i:' .. id, 'v:' .. id)
    redis.call('ZREM', order, id)
  end
  if redis.call('EXISTS', order) == 0 then redis.call('UNLINK', items) else redis.call('HINCRBY', items, 'version', 1) end
end

function erase.handover(thread, was, reason)
  if redis.call('GET', K.handover .. thread) == was then redis.call('SET', K.handover .. thread, reason, 'KEEPTTL') end
end

-- An entry of a stream cannot be changed, so a redacted announcement goes to the end.
function erase.announcement(webhook, position, body)
  if redis.call('XDEL', K.outbox .. webhook, position) == 1 and body ~= '' then
    redis.call('XADD', K.outbox .. webhook, '*', 'body', body)
  end
end

function erase.stray(id, letter)
  local role = redis.call('HGET', K.invalid_messages, id)
  if role and letter ~= '' then
    redis.call('HSET', K.letters, id, letter)
  elseif role then
    for _, hash in ipairs({K.letters, K.invalid_messages}) do redis.call('HDEL', hash, id) end
    for _, index in ipairs({K.dead_letter_index, K.invalid_message_index, K.dead_letters_of_role .. role}) do redis.call('ZREM', index, id) end
  end
end
