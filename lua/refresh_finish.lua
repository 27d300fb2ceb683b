-- Ends refreshes. Each takes effect only if its claim still stands: no Set,
-- Delete or Clear has come between, and the entry has not expired.
--
-- KEYS   the generation; each entry and then its marker
-- ARGV   RefreshAfter; then for each entry: the claim; a kind and a value to
--        store, '' to delete the entry, or 'f' to keep it; the new entry's TTL,
--        or for 'f' the time until the next try
-- Reply  for each entry, 'stood' or 'revoked'
--
-- include: refresh

local refresh_after = ARGV[1]

local replies = {}
for i = 1, (#KEYS - 1) / 2 do
  local key, marker = KEYS[2 * i], KEYS[2 * i + 1]
  local claim, body, ttl = ARGV[3 * i - 1], ARGV[3 * i], ARGV[3 * i + 1]
  local lease = string.sub(claim, 1, LEASE_SIZE)
  local present = read_head(marker) == lease
  local stands = present and belongs_to(stored_generation, lease) and claim == lease .. version(key, marker)
  if not stands then
    if present then
      redis.call('DEL', marker)
    end
  elseif body == FRESH then
    store(marker, stored_generation, FRESH, ttl)
  elseif body == '' then
    redis.call('DEL', key, marker)
  else
    store_fresh(key, marker, stored_generation, body, ttl, refresh_after)
  end
  replies[i] = stands and 'stood' or 'revoked'
end
return replies
