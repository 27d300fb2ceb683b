-- Deletes cache entries or generations, and says which server did.
--
-- KEYS   the keys to delete
-- Reply  the server's id
--
-- include: server_id

redis.call('UNLINK', unpack(KEYS))
return { server_id() }
