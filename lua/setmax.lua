-- Stores a new limit beside the old count, for a recount that still holds the
-- token and has yet to hear from Counter. The count keeps its age.
--
-- KEYS[1]  the counter
-- ARGV     the rule as JSON; the recount's serial; the limit
-- Reply    nothing
--
-- include: token

local counter = load_ledger(load(KEYS[1], cjson.decode(ARGV[1])))
if not (counter.age and held_token(counter, tonumber(ARGV[2]))) then
  return {}
end

local field = redis.call('HGET', counter.key, 'basis') == counter.basis and 'basis' or 'other'
if counter.max ~= UNLIMITED then
  redis.call('HSET', counter.key, field, string.match(counter.basis, '^.* ') .. ARGV[3])
elseif tonumber(ARGV[3]) ~= UNLIMITED then
  redis.call('HDEL', counter.key, 'basis', 'other') -- An unlimited counter has no count to go by.
end
return {}
