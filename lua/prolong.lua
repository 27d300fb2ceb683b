-- Moves the deadline of a slow recount, if it still holds the token.
--
-- KEYS[1]  the counter
-- ARGV     the rule as JSON; the recount's serial; the token's whole lifetime
-- Reply    nothing
--
-- include: token

local counter = load_ledger(load(KEYS[1], cjson.decode(ARGV[1])))
local token = held_token(counter, tonumber(ARGV[2]))
if token then
  token.deadline = token.began + tonumber(ARGV[3]) -- Not from now, so a replay adds nothing.
  redis.call('HSET', counter.key, 'recount', format_token(token))
end
return {}
