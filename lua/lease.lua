-- Takes the right to load each entry that has no value and no live holder.
--
-- A holder renews its leases while it loads, so those of a dead one soon expire.
--
-- KEYS   the generation; the entries
-- ARGV   the caller's id; the leases' TTL; then for each entry '', or the SHA-1
--        of what it holds if that is to be replaced
-- Reply  the entries, each of which is the caller's lease if it won
--
-- include: entry

local id = ARGV[1]
local ttl = ARGV[2]
local unique = nonce(id)
local generation = stored_generation or unique
local lease = LEASE .. id .. unique

local entries = {}
for i = 1, #KEYS - 1 do
  local key = KEYS[1 + i]
  local replace = ARGV[2 + i]
  local entry = belongs_to(stored_generation, read_head(key)) and read(key)
  if not entry or replace ~= '' and redis.sha1hex(entry) == replace then
    store(key, generation, lease, ttl)
    entry = generation .. lease
  end
  entries[i] = entry
end
return entries
