-- Loads a counter, whatever its kind. docs/storage.md lists the fields, and
-- docs/protocol.md says why the steps are safe.
--
-- Any script may run twice, or late, and an error rolls nothing back. So each
-- computes first and writes last, and a broken key reads as a missing one.
--
-- A rule is a limit with its limiter's settings. Times are in milliseconds.
--   kind      the name of its kind, which prepare replaces with the kind itself
--   max       the limit, if no MaxFunc decides it
--   base      Limit.Max as text, then ':' and a digest of any Plans; '' if it has max
--   window    a window's length, or the longest that a period can be
--   credits, lifetime   true if a budget may have credits; if it has only one period
--   shadow    true if it never refuses
--   static    true if it can decide without a recount
--   observed  true if the reply to a grant should have the usage
--   since     microseconds since the limit was added, while that is recent
--   outage    microseconds since the caller saw an outage end, while that is recent
--   listing   true if a recount for another server or another base will do
--   lease, refresh, ahead, recheck, timeout, keep   durations
--
-- include: number, server

local UNLIMITED = -1
local NONE = {}

-- Each kind's file adds a function here that builds the kind. kinds.lua says what
-- a kind has. They are built on demand, since a script's top level runs at every call.
local kind_builders = {}

local function prepare(rule)
  rule.kind = kind_builders[rule.kind]()
  return rule
end

local function prepare_all(rules)
  for index = 1, #rules do
    prepare(rules[index])
  end
  return rules
end

-- last_recount is the serial of the recount that the counter relies on, or 0.
local function last_recount(counter)
  return counter.age and tonumber(string.match(counter.basis, ' (%d+)')) or 0
end

-- use_basis takes the counter's limit and age from a basis, if that suits the rule.
local function use_basis(counter, rule, basis, pattern)
  local began, max = string.match(basis, pattern or basis_pattern(rule))
  if not began then
    return false
  end
  local age = counter.now - began
  if age >= 0 then
    counter.basis = basis
    counter.age = age
    counter.max = rule.max or max + 0
    -- Creates that ran before the limit was added are missing from older counts.
    if rule.since and last_recount(counter) < server_microseconds() - rule.since then
      counter.age = false
    elseif rule.outage and last_recount(counter) < server_microseconds() - rule.outage then
      counter.age = math.max(age, rule.refresh) -- Others may have admitted what it has not seen.
      counter.outdated = true
    end
  end
  return true
end

-- clear makes counter one that does not exist.
local function clear(counter)
  counter.ttl = -1
  counter.now = 0
  counter.bound = 0
  counter.settled = 0
  counter.age = false
  counter.marker = false
end

-- new_counter names the usual fields, since growing a table costs far more.
local function new_counter(rule)
  return {
    rule = rule, key = false, fields = false, marker = false, ttl = 0, now = 0, bound = 0, settled = false,
    max = false, basis = false, age = false, resets = false, epoch = false, at = 0, replayed = false,
    last_command = false, blocks = false, outdated = false, did = false,
  }
end

-- load reads what admission needs, and the field that marker names, if any. It
-- fills a new counter, or one of the same rule that is given. counter.age is false
-- if there is no recount to rely on.
local function load(key, rule, marker, counter)
  local kind = rule.kind
  local fields = kind.fetch(key, marker or '', rule)
  local ttl = redis.call('PTTL', key)
  local clock = tonumber(fields[1])
  local bound = tonumber(fields[2])
  counter = counter or new_counter(rule)
  counter.key = key
  counter.max = rule.max or false
  counter.age = false
  counter.outdated = false
  if ttl >= 0 and clock and bound and clock >= ttl and bound >= 0
    and clock <= LARGEST and bound <= LARGEST and clock % 1 + bound % 1 == 0 then
    counter.ttl = ttl
    counter.now = clock - ttl -- A stored time less the TTL, so no two clocks need to agree.
    counter.bound = bound
    counter.marker = fields[4]
    -- During a deploy, processes with two values of Limit.Max each keep a basis.
    if fields[3] and not use_basis(counter, rule, fields[3])
      and not use_basis(counter, rule, redis.call('HGET', key, 'other') or '') and rule.listing then
      use_basis(counter, rule, fields[3], '^%S+ %d+ (%d+) (%-?%d+)$')
    end
  else
    clear(counter)
    fields = NONE
  end
  kind.decode(counter, fields)
  return counter
end

local function exists(counter)
  return counter.ttl >= 0
end

-- load_ledger adds the fields that say whether a recount is worth running.
local function load_ledger(counter)
  local fields = NONE
  if exists(counter) then
    fields = redis.call('HMGET', counter.key,
      'settled', 'freed', 'overlap', 'doubled', 'count', 'due', 'serial', 'blocks', 'lingering')
    counter.settled = counter.settled or whole(fields[1])
    if not counter.settled or counter.settled > counter.bound then
      clear(counter)
      fields = NONE
    end
  end
  counter.settled = counter.settled or 0
  counter.freed = whole(fields[2]) or 0
  if not counter.rule.kind.forgives then
    counter.overlap = whole(fields[3]) or 0
  end
  counter.doubled = whole(fields[4]) or 0
  counter.count = whole(fields[5])
  counter.due = whole(fields[6]) or 0
  counter.serial = math.max(whole(fields[7]) or 0, last_recount(counter))
  counter.blocks = fields[8] or ''
  local lingering, ends = string.match(fields[9] or '', '^(%d+) (%d+)$')
  counter.linger_ends = math.min(tonumber(ends) or 0, counter.now + counter.rule.keep)
  counter.lingering = counter.linger_ends > counter.now and whole(lingering) or 0
  return counter
end

-- keep_for makes the key exist, and live for at least the given time.
local function keep_for(counter, lifetime)
  if counter.ttl >= lifetime then
    return
  end
  if exists(counter) then
    redis.call('HSET', counter.key, 'clock', digits(counter.now + lifetime))
  else
    if redis.call('EXISTS', counter.key) == 1 then
      redis.call('UNLINK', counter.key) -- It is broken.
    end
    redis.call('HSET', counter.key, 'clock', digits(lifetime), 'bound', '0', 'settled', '0')
  end
  redis.call('PEXPIRE', counter.key, digits(lifetime))
  counter.ttl = lifetime
end

-- lease_for returns the deadline of a reservation that is made or renewed now, and keeps
-- the key until then. lease is nil unless the request has its own.
local function lease_for(counter, lease)
  local deadline = counter.now + (lease or counter.rule.lease)
  if counter.ttl <= (lease or counter.rule.lease) then
    keep_for(counter, (lease or 0) + counter.rule.keep)
  end
  if lease and (whole(redis.call('HGET', counter.key, 'due')) or 0) > deadline then
    redis.call('HSET', counter.key, 'due', digits(deadline))
  end
  return deadline
end

-- add_to_bound stops at the largest number, which a report or a limit that never
-- refuses could pass.
local function add_to_bound(counter, amount)
  local bound = counter.bound + amount
  counter.bound = bound < LARGEST and bound or LARGEST
end
