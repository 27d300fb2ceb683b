-- Stores a value, which revokes any lease on the entry.
--
-- KEYS   the generation; the entry
-- ARGV   a random id; the kind and value; the TTL
-- Reply  nothing
--
-- include: entry

store(KEYS[2], stored_generation or nonce(ARGV[1]), ARGV[2], ARGV[3])
return {}
