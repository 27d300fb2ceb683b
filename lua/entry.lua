-- The prelude of the cache's scripts.
--
-- KEYS[1] is the tenant's generation, a random token, and KEYS[2] is an entry:
-- a string that begins with the generation it belongs to, then one byte for its
-- kind. An entry of any other generation does not exist.

local GENERATION_KEY, ENTRY_KEY = KEYS[1], KEYS[2]
local TOKEN_SIZE = 16
local LEASE = 'l' -- followed by its holder's id and a nonce

-- nonce differs each time, even for a command that arrives twice.
local function nonce(id)
  local time = redis.call('TIME')
  return string.sub(redis.sha1hex(id .. ' ' .. time[1] .. ' ' .. time[2]), 1, TOKEN_SIZE)
end

local function current_generation()
  local generation = redis.pcall('GET', GENERATION_KEY)
  return type(generation) == 'string' and #generation == TOKEN_SIZE and generation or nil
end

-- entry_head is the start of the entry: all of a lease, and little of a value.
local function entry_head()
  local head = redis.pcall('GETRANGE', ENTRY_KEY, 0, 3 * TOKEN_SIZE)
  return type(head) == 'string' and head or ''
end

-- store writes the entry, and has its generation live at least as long.
local function store(generation, body, ttl)
  redis.call('SET', ENTRY_KEY, generation .. body, 'PX', ttl)
  if generation ~= current_generation() or redis.call('PTTL', GENERATION_KEY) < tonumber(ttl) then
    redis.call('SET', GENERATION_KEY, generation, 'PX', ttl)
  end
end
