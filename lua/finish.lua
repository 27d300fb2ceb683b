-- Stores what a recount has found, if it still holds the lock.
--
-- KEYS[1]  the counter
-- ARGV[1]  the rule as JSON
-- ARGV[2]  a ledger of credits, or nothing
-- ARGV[3]  JSON: serial, the recount's; outcome, one of those below; lifetime;
--          max; count, if it was read; and a budget's start, ends and next_ends,
--          from, the start that it had at Begin, and nonce, a random number;
--          with credits also credit, boundaries, trusted and keep, as in store.CreditTerms
-- Reply    1 if the findings were stored, else 0; the drift; the counter's state
--
-- include: lock, state

local rule = prepare(cjson.decode(ARGV[1]))
local found = cjson.decode(ARGV[3])
found.ledger = ARGV[2]
local counter = load_ledger(load(KEYS[1], rule))
local lock = held_lock(counter, found.serial)

-- Each outcome returns the drift, or false if it has stored nothing.
local outcomes = {}
local keeps_lock = { slow = true, max_known = true }

function outcomes.slow()
  lock.deadline = lock.began + found.lifetime -- Not from now, so a replay adds nothing.
  redis.call('HSET', counter.key, 'recount', format_lock(lock))
  return 0
end

-- The new limit goes beside the old count, so that it holds even if the count then fails or hangs.
function outcomes.max_known()
  if not counter.age or counter.max == found.max then
    return 0
  elseif counter.max == UNLIMITED and rule.kind.grant_unlimited then
    redis.call('HDEL', counter.key, 'basis', 'other') -- It has no count to hold the limit against.
  else
    set_basis(counter, (string.gsub(counter.basis, '%-?%d+$', digits(found.max))))
  end
  return 0
end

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
  if not keeps_lock[found.outcome] then
    redis.call('HDEL', counter.key, 'recount')
  end
  drift = outcomes[found.outcome]()
end
local reply = { drift and 1 or 0, drift or 0 }
append_state(reply, 2, counter, 0)
return reply
