-- Makes a recount come before the next decision. HDEL works on a full server.
--
-- KEYS[1]  the counter
-- ARGV[1]  one of the scopes below
-- Reply    nothing
--
-- include: counter

local scopes = {
  -- A running recount may have read the old state, so it loses its lock.
  count = { 'basis', 'other', 'recount' },
  usage = { 'basis', 'other', 'recount', 'resets', 'epoch', 'period' },
  -- For the processes with another Limit.Max, after a recount by this one.
  others = { 'other' },
}

if redis.call('TYPE', KEYS[1]).ok == 'hash' then
  redis.call('HDEL', KEYS[1], unpack(scopes[ARGV[1]]))
  if ARGV[1] == 'usage' and redis.call('HGET', KEYS[1], 'peak') then
    -- No process may restore what it saw of a budget before this.
    redis.call('HSET', KEYS[1], 'reset', digits(wall_time()))
  end
end
return {}
