-- Claims the refresh of each entry that has no marker.
--
-- KEYS   the generation; each entry and then its marker
-- ARGV   the caller's id; the leases' TTL
-- Reply  for each entry the caller's claim, or '' if it has none
--
-- include: refresh

local id = ARGV[1]
local ttl = ARGV[2]
local lease = LEASE .. id .. nonce(id)

local function claim(key, marker)
  local entry = read_head(key)
  local kind = string.sub(entry, TOKEN_SIZE + 1, TOKEN_SIZE + 1)
  local entry_ttl = redis.call('PTTL', key)
  if not belongs_to(stored_generation, entry) or kind == LEASE or entry_ttl <= 1 then
    return ''
  end
  local held = read_head(marker)
  if not belongs_to(stored_generation, held) then
    store(marker, stored_generation, lease, ttl)
    held = stored_generation .. lease
    -- Now even a write in this same millisecond changes the version.
    redis.call('PEXPIRE', key, string.format('%d', entry_ttl - 1))
  end
  -- The lease is also the caller's if this command has run before.
  local mine = string.sub(held, TOKEN_SIZE + 1, 2 * TOKEN_SIZE + 1) == LEASE .. id
  return mine and held .. version(key, marker) or ''
end

local claims = {}
for i = 1, (#KEYS - 1) / 2 do
  claims[i] = claim(KEYS[2 * i], KEYS[2 * i + 1])
end
return claims
