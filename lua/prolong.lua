-- Moves the deadline of a slow recount, if it still holds the lock.
--
-- KEYS[1]  the counter
-- ARGV     the rule as JSON; the recount's serial; the lock's whole lifetime
-- Reply    nothing
--
-- include: lock

local counter = load_ledger(load(KEYS[1], prepare(cjson.decode(ARGV[1]))))
local lock = held_lock(counter, tonumber(ARGV[2]))
if lock then
  lock.deadline = lock.began + tonumber(ARGV[3]) -- Not from now, so a replay adds nothing.
  redis.call('HSET', counter.key, 'recount', format_lock(lock))
end
return {}
