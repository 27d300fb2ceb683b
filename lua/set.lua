-- Stores an entry, which revokes any lease on it.
--
-- KEYS   the generation; the entry; with RefreshAfter, its marker
-- ARGV   RefreshAfter or 0; the caller's id; the entry's kind and value; its TTL
-- Reply  the server's id
--
-- include: entry, server_id

local refresh_after, id, body, ttl = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
store_fresh(KEYS[2], KEYS[3], stored_generation or nonce(id), body, ttl, refresh_after)
return { server_id() }
