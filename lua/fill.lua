-- Replaces each lease that still stands. Set, Delete and Clear all revoke a
-- lease, so a slow load cannot bring an old value back.
--
-- KEYS   the generation; the entries
-- ARGV   for each entry: its lease; what to put in its place, which is a kind
--        and a value, the lease again to renew it, or '' to give it up; the TTL
-- Reply  for each entry, 'stood' or 'revoked'
--
-- include: entry

local replies = {}
for i = 1, #KEYS - 1 do
  local key = KEYS[1 + i]
  local lease, body, ttl = ARGV[3 * i - 2], ARGV[3 * i - 1], ARGV[3 * i]
  local present = read_head(key) == lease
  local stands = present and belongs_to(stored_generation, lease)
  if stands and body ~= '' then
    store(key, stored_generation, body, ttl)
  elseif present then
    redis.call('DEL', key)
  end
  replies[i] = stands and 'stood' or 'revoked'
end
return replies
