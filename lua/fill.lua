-- Replaces each lease that still stands. Set, Delete and Clear all revoke a
-- lease, so a slow load cannot bring an old value back.
--
-- KEYS   the generation; each entry and then, with RefreshAfter, its marker
-- ARGV   RefreshAfter or 0; then for each entry: its lease; what to put in its
--        place, which is a kind and a value, the lease again to renew it, or ''
--        to give it up; the TTL
-- Reply  for each entry, 'stood' or 'revoked'
--
-- include: entry

local refresh_after = ARGV[1]
local has_markers = refresh_after ~= '0'

local replies = {}
for i = 1, (#ARGV - 1) / 3 do
  local key = KEYS[has_markers and 2 * i or 1 + i]
  local lease, body, ttl = ARGV[3 * i - 1], ARGV[3 * i], ARGV[3 * i + 1]
  local present = read_head(key) == lease
  local stands = present and belongs_to(stored_generation, lease)
  if stands and body ~= '' then
    local marker = has_markers and string.sub(body, 1, 1) ~= LEASE and KEYS[2 * i + 1]
    store_fresh(key, marker, stored_generation, body, ttl, refresh_after)
  elseif present then
    redis.call('DEL', key)
  end
  replies[i] = stands and 'stood' or 'revoked'
end
return replies
