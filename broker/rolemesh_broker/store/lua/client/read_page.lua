#!lua flags=no-writes
-- Read a sorted set in descending order, after a position that need not exist any more. The work of a call is bounded.
-- ARGV: the set, the position's score and member, how many to find, the most to examine, text that a member must
-- contain, then texts that the head of the run with that id must contain.
-- Returns the members found and, unless the set has ended, the score and member of the position to continue from.

local index, score, member, wanted, most = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4]), tonumber(ARGV[5])

local function sorts_before(one, other)  -- Lua's own `<` follows the locale.
  for at = 1, math.min(#one, #other) do
    if one:byte(at) ~= other:byte(at) then return one:byte(at) < other:byte(at) end
  end
  return #one < #other
end

local function matches(name)
  if not name:find(ARGV[6], 1, true) then return false end
  local head = #ARGV > 6 and redis.call('HGET', K.run .. name, 'head') or ''
  for at = 7, #ARGV do
    if not head:find(ARGV[at], 1, true) then return false end
  end
  return true
end

-- Members with equal scores are sorted by name, so a binary search finds the rank after the position.
local first, beyond = redis.call('ZCOUNT', index, '(' .. score, '+inf'), redis.call('ZCOUNT', index, score, '+inf')
while first < beyond do
  local middle = math.floor((first + beyond) / 2)
  if sorts_before(redis.call('ZREVRANGE', index, middle, middle)[1], member) then beyond = middle else first = middle + 1 end
end

local found, names, last = {}, redis.call('ZREVRANGE', index, first, first + most - 1), 0
while last < #names and #found < wanted do
  last = last + 1
  if matches(names[last]) then found[#found + 1] = names[last] end
end
if first + last >= redis.call('ZCARD', index) then return {found} end
return {found, redis.call('ZSCORE', index, names[last]), names[last]}
