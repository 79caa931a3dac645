-- Settle the reservations of calls, against limits and budgets.
--
-- A call: needs; and for a model its name, task, the most usage it can have, and its budgets with their run.

local NEAR_BUDGET = 0.8

local function amounts(usage)
  return {tokens = usage.input_tokens + usage.output_tokens, usd = usage.usd or 0}
end

-- A receipt with no usage is for a call that cost nothing.
local function settle_call(offer, id, receipt)
  local stored = redis.call('HGET', K.calls .. offer, id)
  if not stored then return end
  redis.call('HDEL', K.calls .. offer, id)
  local call = cjson.decode(stored)
  if not call.model then return release(call.needs) end

  local usage = receipt.forfeit and call.usage or receipt.usage
  local used, reserved, near = usage and amounts(usage) or {tokens = 0, usd = 0}, amounts(call.usage), nil
  release(call.needs, used.tokens, used.usd)
  local totals = K.budget .. call.run
  for _, budget in ipairs(redis.call('EXISTS', totals) == 1 and call.budgets or {}) do
    for unit, amount in pairs(used) do
      local field = budget.scope .. ' ' .. unit
      redis.call('HINCRBYFLOAT', totals, field .. ' reserved', -reserved[unit])
      local spent, mark = tonumber(redis.call('HINCRBYFLOAT', totals, field, amount)), budget[unit]
      if mark and spent >= mark * NEAR_BUDGET and spent - amount < mark * NEAR_BUDGET then near = budget.scope end
    end
  end
  if not usage then return end
  if not receipt.estimated then redis.call('HDEL', K.hold .. call.model, 'strikes') end
  post('spent', cjson.encode({
    task = call.task, model = call.model, usage = usage, near_budget = near,
    estimated = receipt.estimated, seconds = receipt.seconds, call = receipt.call,
  }))
end

-- Nobody knows what a call that was cut off has cost, so all that it reserved counts as spent.
local function forfeit_calls(worker, offer)
  if redis.call('SREM', K.calling .. worker, offer) == 0 then return end
  for _, id in ipairs(redis.call('HKEYS', K.calls .. offer)) do
    settle_call(offer, id, {forfeit = true, estimated = true})
  end
end
