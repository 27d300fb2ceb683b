-- Begins a recount by taking the counter's one token.
--
-- KEYS[1]  the counter
-- ARGV[1]  the rule as JSON
-- ARGV[2]  JSON: owner, this attempt's id; seen, the serial of the basis that
--          the caller found wanting; must_count, true if it needs a count even
--          without a limit; swept, true if it has just run sweep.lua; overrule,
--          the serial of a recount that it has outwaited; lifetime, the token's
--          unless prolong.lua follows
-- Reply    one of the codes below, a serial, the time left on the token, and 1 if
--          the server hides its restarts from scripts, else 0
--
-- include: token

local STARTED, NOT_NEEDED, BUSY, SWEEP_FIRST = 1, 2, 3, 4

-- miniredis has no INFO replication either, but users' tests should hear nothing of it.
local blind = server_identity() == '-'
  and not string.find(type(info) == 'table' and info.err or '', 'section (replication) is not supported', 1, true)
  and 1 or 0

local rule = cjson.decode(ARGV[1])
local attempt = cjson.decode(ARGV[2])
local counter = load_ledger(load(KEYS[1], rule))
local in_flight = counter.bound > counter.settled

if exists(counter) then
  local token = load_token(counter)
  if redis.call('HGET', counter.key, 'owner') == attempt.owner then
    return { token and STARTED or NOT_NEEDED, counter.serial, 0, blind } -- A replay.
  end
  if counter.age and basis_serial(counter) ~= attempt.seen and (counter.count or not attempt.must_count) then
    return { NOT_NEEDED, counter.serial, 0, blind }
  end
  if token and token.deadline > counter.now and counter.serial ~= attempt.overrule then
    return { BUSY, counter.serial, math.min(token.deadline - counter.now, rule.keep), blind } -- It may be garbled.
  end
  -- due assumes one length of lease. An old count is swept regardless, in case
  -- another process uses a shorter one.
  local old = not counter.age or counter.age >= rule.recheck
  if (in_flight or rule.window) and (counter.due <= counter.now or old) and not attempt.swept then
    return { SWEEP_FIRST, counter.serial, 0, blind }
  end
end

-- The server makes the serial, and never the same one twice even if the key was
-- lost. So a Begin that arrives again cannot make room for its old Finish.
local serial = math.max(counter.serial + 1, server_microseconds())
local due = in_flight and counter.due or counter.now + rule.lease
local token = {
  began = counter.now, deadline = counter.now + attempt.lifetime, settled = counter.settled, freed = counter.freed,
}

keep_for(counter, rule.keep)
redis.call('HSET', counter.key, 'serial', digits(serial), 'owner', attempt.owner, 'due', digits(due),
  'recount', format_token(token))
return { STARTED, serial, 0, blind }
