-- Begins a recount by taking the counter's lock.
--
-- KEYS[1]  the counter
-- ARGV[1]  the rule as JSON
-- ARGV[2]  JSON: owner, this attempt's id; seen, the serial of the recount that
--          was not good enough; must_count, true if the caller needs a count even
--          without a limit; swept, true if it has just run sweep.lua; overrule,
--          the serial of a recount that it has outwaited; lifetime, the lock's
--          unless finish.lua prolongs it
-- Reply    one of the codes below; a serial; the time left on the lock; the
--          server's time; a budget's start, and the end that its period first had;
--          1 if the server has no identity; the likely usage; the field credits, and
--          what it is to read of the field log, or 0 for each
--
-- include: lock

local STARTED, NOT_NEEDED, BUSY, SWEEP_FIRST = 1, 2, 3, 4

local rule = prepare(cjson.decode(ARGV[1]))
local attempt = cjson.decode(ARGV[2])
local counter = load_ledger(load(KEYS[1], rule))
local in_flight = counter.bound > counter.settled
  or exists(counter) and rule.kind.may_hold and rule.kind.may_hold(counter)

local function answer(code, serial, left)
  return {
    code, serial, left or 0, wall_time(), counter.start or 0, counter.first_ends or 0, is_blind() and 1 or 0,
    likely_usage(counter), counter.credit and redis.call('HGET', counter.key, 'credits') or 0,
    counter.log and split_log(counter.log) or 0,
  }
end

if exists(counter) then
  local lock = load_lock(counter)
  if redis.call('HGET', counter.key, 'owner') == attempt.owner then
    return answer(lock and STARTED or NOT_NEEDED, counter.serial) -- A replay.
  end
  if counter.age and last_recount(counter) ~= attempt.seen and (counter.count or not attempt.must_count) then
    return answer(NOT_NEEDED, counter.serial)
  end
  if lock and lock.deadline > counter.now and counter.serial ~= attempt.overrule then
    return answer(BUSY, counter.serial, math.min(lock.deadline - counter.now, rule.keep)) -- It may be garbled.
  end
  -- due assumes one length of lease. An old count is swept regardless, in case
  -- another process uses a shorter one.
  local old = not counter.age or counter.age >= rule.recheck
  if in_flight and (counter.due <= counter.now or old) and not attempt.swept then
    return answer(SWEEP_FIRST, counter.serial)
  end
end

-- The server makes the serial, and never the same one twice even if the key was
-- lost. So a Begin that arrives again cannot make room for its old Finish.
local serial = math.max(counter.serial + 1, server_microseconds())
local due = in_flight and counter.due or counter.now + rule.lease
local lock = {
  began = counter.now, deadline = counter.now + attempt.lifetime, settled = counter.settled, freed = counter.freed,
  overlap = rule.kind.forgives and counter.overlap or 0,
}

keep_for(counter, rule.keep)
mark_log_read(counter)
redis.call('HSET', counter.key, 'serial', digits(serial), 'owner', attempt.owner, 'due', digits(due),
  'recount', format_lock(lock))
return answer(STARTED, serial)
