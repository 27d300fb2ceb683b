-- The prelude of every script that reads a counter. docs/storage.md lists the
-- fields, and docs/guarantees.md says why the steps are safe.
--
-- Any script may run twice, or late, and an error rolls nothing back. So each
-- computes first and writes last, and a broken key reads as a missing one.
--
-- A rule is a limit with its limiter's settings. Times are in milliseconds.
--   max      the limit, if no MaxFunc decides it
--   base     the Limit.Max that MaxFunc is given, as text; '' without MaxFunc
--   window   the window's length, if it has one
--   shadow   true if it never refuses
--   certain  true if it can decide without a recount
--   since    microseconds since the limit was added, while that is recent
--   lease, refresh, recheck, keep   durations
--
-- include: number

local UNLIMITED = -1
local NONE = {}

-- server_identity changes whenever acknowledged writes may have been lost.
-- info is the reply to INFO, or its error.
local identity, info
local function server_identity()
  if not identity then
    info = redis.pcall('INFO', 'replication')
    local at = type(info) == 'string' and string.find(info, 'master_replid:', 1, true)
    identity = at and string.sub(info, at + 14, at + 21) or '-'
  end
  return identity
end

local function server_microseconds()
  local time = redis.call('TIME')
  return tonumber(time[1]) * 1000000 + tonumber(time[2])
end

-- stamp begins a basis, and names what it depends on besides the database.
local function stamp(rule)
  if not rule.stamp then
    rule.stamp = server_identity() .. '/' .. rule.base .. ' '
  end
  return rule.stamp
end

-- basis_serial is the number of the recount that the counter relies on, or 0.
local function basis_serial(counter)
  return counter.age and tonumber(string.match(counter.basis, ' (%d+)')) or 0
end

-- adopt takes the counter's limit and age from a basis, if that suits the rule.
local function adopt(counter, basis)
  local rule = counter.rule
  local prefix = rule.stamp or stamp(rule)
  if not basis or string.find(basis, prefix, 1, true) ~= 1 then
    return false
  end
  local began, max = string.match(basis, '^%d+ (%d+) (%-?%d+)$', #prefix + 1)
  local age = began and counter.now - began
  if age and age >= 0 then
    counter.basis = basis
    counter.age = age
    counter.max = rule.max or tonumber(max)
    -- Creates that ran before the limit was added are missing from older counts.
    if rule.since and basis_serial(counter) < server_microseconds() - rule.since then
      counter.age = false
    end
  end
  return true
end

-- clear makes counter one that does not exist.
local function clear(counter)
  counter.reservations = false
  counter.ttl = -1
  counter.now = 0
  counter.bound = 0
  counter.settled = 0
  counter.age = false
  return counter
end

-- fetch reads what admission needs, and the reservations of an id if it is given one.
local function fetch(key, ...)
  return redis.pcall('HMGET', key, 'clock', 'bound', 'basis', ...), redis.call('PTTL', key)
end

-- decode fills counter from what fetch has read. counter.age is false if there is
-- no recount to rely on.
local function decode(counter, key, rule, fields, ttl)
  local clock = whole(fields[1])
  local bound = whole(fields[2])
  counter.key = key
  counter.rule = rule
  counter.max = rule.max
  counter.age = false
  counter.resets = false
  if ttl < 0 or not clock or not bound or clock < ttl then
    return clear(counter)
  end
  counter.reservations = fields[4]
  counter.ttl = ttl
  counter.now = clock - ttl -- A stored epoch less the TTL, so no two clocks need to agree.
  counter.bound = bound

  -- During a deploy, processes with two values of Limit.Max each keep a basis.
  if not adopt(counter, fields[3]) and fields[3] then
    adopt(counter, redis.call('HGET', key, 'other'))
  end
  if rule.window then
    local resets = whole(redis.call('HGET', key, 'resets')) or 0
    if resets > counter.now and resets <= counter.now + rule.window then
      counter.resets = resets
    else
      counter.bound = 0
    end
  end
  return counter
end

local function load(key, rule)
  return decode({}, key, rule, fetch(key))
end

local function exists(counter)
  return counter.ttl >= 0
end

-- load_ledger adds the fields that say whether a recount is worth running.
local function load_ledger(counter)
  local fields = NONE
  if exists(counter) then
    fields = redis.call('HMGET', counter.key, 'settled', 'freed', 'overlap', 'doubled', 'count', 'due', 'serial')
  end
  counter.settled = counter.rule.window and counter.bound or whole(fields[1])
  if not counter.settled or counter.settled > counter.bound then
    clear(counter)
    fields = NONE
  end
  counter.freed = whole(fields[2]) or 0
  counter.overlap = whole(fields[3]) or 0
  counter.doubled = whole(fields[4]) or 0
  counter.count = whole(fields[5])
  counter.due = whole(fields[6]) or 0
  counter.serial = math.max(whole(fields[7]) or 0, basis_serial(counter))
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
    redis.call('HSET', counter.key, 'clock', digits(lifetime), 'bound', 0, 'settled', 0)
  end
  redis.call('PEXPIRE', counter.key, digits(lifetime))
  counter.ttl = lifetime
end

-- append_snapshot adds the counter's state to a reply, in the order of the Go
-- type snapshot.
local function append_snapshot(reply, counter)
  load_ledger(counter)
  local size = #reply
  reply[size + 1] = basis_serial(counter)
  reply[size + 2] = counter.age or 0
  reply[size + 3] = counter.serial
  reply[size + 4] = counter.now
  reply[size + 5] = counter.max or 0
  reply[size + 6] = counter.bound
  reply[size + 7] = counter.settled
  reply[size + 8] = counter.freed
  reply[size + 9] = counter.overlap
  reply[size + 10] = counter.doubled
  reply[size + 11] = counter.count or -1
  reply[size + 12] = counter.due
  reply[size + 13] = counter.resets and counter.resets - counter.now or 0
end
