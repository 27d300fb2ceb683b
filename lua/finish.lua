-- Ends a recount, if it still holds the token. Apart from an abort, this is the
-- only step that lowers the bound.
--
-- KEYS[1]  the counter
-- ARGV     the rule as JSON; the recount's serial; then, unless a callback
--          failed, the limit; then, if it was read, the count. In place of
--          the limit, 'drop' says that the old numbers must not be used
-- Reply    1 if the token stood, else 0; the drift; the time on the counter
--
-- include: token

local rule = cjson.decode(ARGV[1])
local serial = tonumber(ARGV[2])
local max = tonumber(ARGV[3])
local count = tonumber(ARGV[4])

local counter = load_ledger(load(KEYS[1], rule))
local token = held_token(counter, serial)
if not token then
  return { 0, 0, counter.now }
end
redis.call('HDEL', counter.key, 'recount')
if not max then
  if ARGV[3] == 'drop' then
    redis.call('HDEL', counter.key, 'basis', 'other')
  end
  return { 1, 0, counter.now }
end

local drift = 0
if count then
  -- Whatever was in flight at any moment since Begin may or may not be in the
  -- count, so all of it is added on top.
  local overlap = math.max(0, counter.bound - token.settled)
  local bound = math.min(overlap + count, LARGEST)
  local reserved = counter.bound - counter.settled
  local freed = math.max(0, counter.freed - token.freed)

  -- The previous count tells how much of the overlap really was counted twice.
  -- What neither that nor a recent delete explains is drift.
  local doubled = 0
  if counter.count then
    local surplus = count - (token.settled - token.freed - counter.doubled)
    doubled = math.max(0, math.min(surplus, overlap))
    drift = surplus < 0 and math.min(0, surplus + freed) or surplus - doubled
  end
  redis.call('HSET', counter.key, 'bound', digits(bound), 'settled', digits(bound - reserved),
    'freed', digits(freed), 'overlap', digits(overlap), 'doubled', digits(doubled), 'count', digits(count))
else
  redis.call('HDEL', counter.key, 'count')
end

local old_basis = redis.call('HGET', counter.key, 'basis')
if old_basis and string.find(old_basis, stamp(rule), 1, true) ~= 1 then
  redis.call('HSET', counter.key, 'other', old_basis)
end
redis.call('HSET', counter.key, 'basis', string.format('%s%d %d %d', stamp(rule), serial, token.began, max))
return { 1, drift, counter.now }
