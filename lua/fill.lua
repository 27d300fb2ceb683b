-- Replaces a lease, if it still stands. Set, Delete and Clear all revoke it, so
-- a slow load cannot bring an old value back.
--
-- KEYS   the generation; the entry
-- ARGV   the lease; what to put in its place, which is a kind and a value, the
--        lease again to renew it, or '' to give it up; the TTL
-- Reply  1 if the lease stood, else 0
--
-- include: entry

local lease = ARGV[1]
local generation = string.sub(lease, 1, TOKEN_SIZE)
if entry_head() ~= lease then
  return { 0 }
end
local stands = generation == current_generation()
if stands and ARGV[2] ~= '' then
  store(generation, ARGV[2], ARGV[3])
else
  redis.call('DEL', ENTRY_KEY)
end
return { stands and 1 or 0 }
