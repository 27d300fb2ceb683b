-- Says which server now holds a key.
--
-- KEYS[1]  the key, which is not read
-- Reply    the server's id
--
-- include: server_id

return { server_id() }
