-- What the two scripts of a refresh share.
--
-- The entry stays in service, so the refresh's lease goes in the marker. Delete
-- leaves markers alone, and a writer without RefreshAfter knows of none. So a
-- refresh holds a claim: its lease, and then the version of the entry that it set
-- out to replace.
--
-- include: entry

local LEASE_SIZE = 3 * TOKEN_SIZE + 1

-- version changes with every write of the entry. The same bytes can be written
-- again, so it includes when the entry expires, relative to the marker.
local function version(key, marker)
  local marker_ttl, entry_ttl
  repeat -- Before Redis 7.2 the clock runs on during a script.
    marker_ttl = redis.call('PTTL', marker)
    entry_ttl = redis.call('PTTL', key)
  until marker_ttl == redis.call('PTTL', marker)
  return string.format('%s %d', redis.sha1hex(read(key)), entry_ttl - marker_ttl)
end
