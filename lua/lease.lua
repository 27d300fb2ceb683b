-- Takes the right to load an entry, unless it has a value or a live holder.
--
-- A holder renews its lease while it loads, so that of a dead one soon expires.
--
-- KEYS   the generation; the entry
-- ARGV   the caller's id; the lease's TTL; the SHA-1 of an entry to replace
--        whatever it holds, or ''
-- Reply  the entry, which is the caller's lease if it won
--
-- include: entry

local id = ARGV[1]
local ttl = ARGV[2]
local generation = current_generation()

if generation and string.sub(entry_head(), 1, TOKEN_SIZE) == generation then
  local entry = redis.call('GET', ENTRY_KEY)
  if ARGV[3] == '' or redis.sha1hex(entry) ~= ARGV[3] then
    return entry
  end
end

local lease = LEASE .. id .. nonce(id)
generation = generation or nonce(id)
store(generation, lease, ttl)
return generation .. lease
