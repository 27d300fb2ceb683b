-- Returns one page of a SCAN. As a script it goes wherever a tenant's keys now
-- are, which a plain SCAN does not.
--
-- KEYS   two keys that have the tenant's hash tag and never exist. A Cluster
--        refuses such a command while the slot is split between two nodes
-- ARGV   the cursor; the pattern; about how many keys to look at
-- Reply  the server's identity, or '' where INFO is refused; the next cursor;
--        the keys that match

local page = redis.call('SCAN', ARGV[1], 'MATCH', ARGV[2], 'COUNT', ARGV[3])
local info = redis.pcall('INFO', 'replication')

local reply = { type(info) == 'string' and string.match(info, 'master_replid:(%x+)') or '', page[1] }
for i, key in ipairs(page[2]) do
  reply[2 + i] = key
end
return reply
