#!lua flags=no-writes
-- Walk a sorted set downwards from a place, which need no longer be in it. One call looks at a bounded number.
-- ARGV: the set, the place's score and member, how many to find, the most to look at, text that a member must hold,
-- then texts that the head of the run of that name must hold.
-- Returns the members found and, unless the end was reached, the score and member of the place to go on from.

local index, score, member, wanted, most = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4]), tonumber(ARGV[5])

local function below(one, other)  -- Lua's own `<` follows the locale.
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

local first, beyond = redis.call('ZCOUNT', index, '(' .. score, '+inf'), redis.call('ZCOUNT', index, score, '+inf')
while first < beyond do
  local middle = math.floor((first + beyond) / 2)
  if below(redis.call('ZREVRANGE', index, middle, middle)[1], member) then beyond = middle else first = middle + 1 end
end

local found, names, last = {}, redis.call('ZREVRANGE', index, first, first + most - 1), 0
while last < #names and #found < wanted do
  last = last + 1
  if matches(names[last]) then found[#found + 1] = names[last] end
end
if first + last >= redis.call('ZCARD', index) then return {found} end
return {found, redis.call('ZSCORE', index, names[last]), names[last]}
