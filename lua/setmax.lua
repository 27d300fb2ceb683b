-- Stores a new limit beside the old count, for a recount that still holds the
-- lock. So a new plan holds even if the count then fails or hangs.
--
-- KEYS[1]  the counter
-- ARGV     the rule as JSON; the recount's serial; the limit
-- Reply    nothing
--
-- include: lock

local counter = load_ledger(load(KEYS[1], prepare(cjson.decode(ARGV[1]))))
local max = tonumber(ARGV[3])
if counter.age and counter.max ~= max and held_lock(counter, tonumber(ARGV[2])) then
  if counter.max == UNLIMITED and counter.rule.kind.grant_unlimited then
    redis.call('HDEL', counter.key, 'basis', 'other') -- It has no count to hold the limit against.
  else
    set_basis(counter, (string.gsub(counter.basis, '%-?%d+$', digits(max))))
  end
end
return {}
