-- What the cache's scripts share.
--
-- KEYS[1] is the tenant's generation, a random token, and the other keys are
-- entries. An entry is a string that begins with the generation it belongs to,
-- then one byte for its kind. An entry of any other generation does not exist.
--
-- With RefreshAfter an entry has a marker, a key of the same form. While that
-- exists, nobody begins to refresh the entry.

local GENERATION_KEY = KEYS[1]
local TOKEN_SIZE = 16
local LEASE = 'l' -- followed by its holder's id and a nonce
local FRESH = 'f' -- only in a marker

-- nonce differs each time, even for a command that arrives twice.
local function nonce(id)
  local time = redis.call('TIME')
  return string.sub(redis.sha1hex(id .. ' ' .. time[1] .. ' ' .. time[2]), 1, TOKEN_SIZE)
end

-- read returns a key's string, or '' if it is missing or of another type.
local function read(key)
  local text = redis.pcall('GET', key)
  return type(text) == 'string' and text or ''
end

-- read_head is read for just the start: all of a lease, and little of a value.
local function read_head(key)
  local head = redis.pcall('GETRANGE', key, 0, 3 * TOKEN_SIZE)
  return type(head) == 'string' and head or ''
end

local function belongs_to(generation, entry)
  return string.sub(entry, 1, TOKEN_SIZE) == generation
end

local stored_generation = read(GENERATION_KEY)
if #stored_generation ~= TOKEN_SIZE then
  stored_generation = nil
end

local generation_ttl = 0 -- the least that it is known to have

-- store writes an entry, and has its generation live at least as long.
local function store(key, generation, body, ttl)
  redis.call('SET', key, generation .. body, 'PX', ttl)
  if tonumber(ttl) > generation_ttl then
    generation_ttl = tonumber(ttl)
    if generation ~= stored_generation or redis.call('PTTL', GENERATION_KEY) < generation_ttl then
      redis.call('SET', GENERATION_KEY, generation, 'PX', ttl)
    end
  end
end

-- store_fresh stores an entry, and marks it as fresh if it has a marker.
local function store_fresh(key, marker, generation, body, ttl, refresh_after)
  store(key, generation, body, ttl)
  if marker then
    store(marker, generation, FRESH, tonumber(refresh_after) < tonumber(ttl) and refresh_after or ttl)
  end
end
