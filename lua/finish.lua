-- Ends a recount, if it still holds the lock.
--
-- KEYS[1]  the counter
-- ARGV[1]  the rule as JSON
-- ARGV[2]  JSON: serial, the recount's; outcome, one of those below; max; count,
--          if it was read; and a budget's start, ends and next_ends, from, the start
--          that it had at Begin, and nonce, a random number
-- Reply    1 if the findings were stored, else 0; the drift; the counter's state
--
-- include: lock, state

local rule = prepare(cjson.decode(ARGV[1]))
local found = cjson.decode(ARGV[2])
local counter = load_ledger(load(KEYS[1], rule))
local lock = held_lock(counter, found.serial)

-- Each outcome returns the drift, or false if it has stored nothing.
local outcomes = {}

function outcomes.complete()
  local drift = not rule.kind.recount and 0 or rule.kind.recount(counter, lock, found)
  if drift then
    set_basis(counter, string.format('%s%d %d %d', basis_prefix(rule), found.serial, lock.began, found.max))
  end
  return drift
end

function outcomes.failed()
  return 0
end

-- The callbacks have given an answer such as "no such tenant".
function outcomes.rejected()
  redis.call('HDEL', counter.key, 'basis', 'other')
  return 0
end

local drift = false
if lock then
  redis.call('HDEL', counter.key, 'recount')
  drift = outcomes[found.outcome]()
end
local reply = { drift and 1 or 0, drift or 0 }
append_state(reply, 2, counter, 0)
return reply
