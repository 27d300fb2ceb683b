-- Grants requests, each on all of its counters or on none.
--
-- Requests for the same amounts on the same counters come as one group, of at
-- most #SEATS, and are granted in order for as long as they fit.
--
-- KEYS     the counters of each group in turn
-- ARGV[1]  JSON: the rules
-- ARGV[2]  JSON, for each group: its terms, unless they are those of the group
--          before; how many requests it has; its id. The terms are an array:
--          whether it wants snapshots, and then for each counter a rule's number,
--          the amount, and the serial above which a recount is fresh at any age
-- Reply    for each group: how many were granted, and a snapshot of each counter;
--          or just ALL_HELD, if there is no more to say and it wants no more
--
-- include: counter, reservation

local ALL_HELD = -1
local SEATS = 'abcdefghijklmnopqrstuvwxyzABCDEF'

local rules = cjson.decode(ARGV[1])
local input = cjson.decode(ARGV[2])

-- capacity is how many of the wanted requests the counter can serve.
local function capacity(counter, amount, fresh_after, wanted)
  local rule = counter.rule
  if counter.reservations then -- A replay is told what the first run was.
    local _, _, seats = parse_reservations(counter.reservations)
    return math.min(wanted, #(seats or ''))
  end
  if not (rule.certain or counter.age and (counter.age < rule.refresh or basis_serial(counter) > fresh_after)) then
    return 0
  end
  local room = counter.max - counter.bound
  if amount * wanted <= room or counter.max == UNLIMITED or rule.shadow then
    return wanted
  end
  return math.max(0, math.floor(room / amount))
end

-- Unlimited creates hold nothing, but a limit may return, so the bound still
-- covers them. As overlap they are recounted before they cause a refusal.
local function note_unlimited(counter, amount)
  if exists(counter) and exists(load_ledger(counter)) then
    local added = math.max(0, math.min(amount, LARGEST - counter.bound))
    counter.bound = counter.bound + added
    redis.call('HSET', counter.key, 'bound', digits(counter.bound),
      'settled', digits(counter.settled + added), 'overlap', digits(counter.overlap + added))
  end
end

local function hold(key, bound, id, amount, deadline, granted)
  redis.call('HSET', key, 'bound', digits(bound),
    id, format_reservations(amount, deadline, granted == 1 and 'a' or string.sub(SEATS, 1, granted)))
end

local function take(counter, amount, id, granted)
  local rule = counter.rule
  local deadline = counter.now + rule.lease
  if rule.window then
    if not counter.resets then
      keep_for(counter, rule.window)
      counter.resets = counter.now + rule.window
      redis.call('HSET', counter.key, 'resets', digits(counter.resets), 'bound', 0)
    end
    deadline = counter.resets
  elseif counter.ttl <= rule.lease then
    keep_for(counter, rule.keep)
  end

  local bound = counter.bound + amount * granted
  counter.bound = bound < LARGEST and bound or LARGEST -- A limit that never refuses could pass it.
  hold(counter.key, counter.bound, id, amount, deadline, granted)
end

-- grant_plainly is a shortcut for the usual group: a new one, on one cap that has a
-- fresh count and room for all. It saves Redis a tenth of a Do, by building
-- no counter. If it has any doubt it writes nothing, and leaves the group to decide.
local function grant_plainly(key, rule, fields, ttl, amount, id, wanted)
  if rule.window or rule.since or not fields[3] or fields[4] or ttl <= rule.lease then
    return false
  end
  if not rule.pattern then
    rule.pattern = '^' .. string.gsub(stamp(rule), '%-', '%%-') .. '%d+ (%d+) ' .. (rule.max and '' or '(%d+)$')
  end
  local began, max = string.match(fields[3], rule.pattern)
  local clock = tonumber(fields[1])
  local bound = tonumber(fields[2])
  if not (began and clock and bound and bound >= 0 and bound % 1 == 0) then
    return false
  end
  local now = clock - ttl
  local age = now - began
  bound = bound + amount * wanted
  if age >= 0 and age < rule.refresh and bound <= (rule.max or tonumber(max)) then
    hold(key, bound, id, amount, now + rule.lease, wanted)
    return true
  end
  return false
end

local reply = {}
local counters = {} -- Each group uses the tables of the one before.

-- decide serves a group whose first counter has been fetched.
local function decide(terms, keys_used, id, wanted, fields, ttl)
  local size = (#terms - 1) / 3
  local granted = wanted
  for index = 1, size do
    local key = KEYS[keys_used + index]
    if index > 1 then
      fields, ttl = fetch(key, id)
    end
    counters[index] = decode(counters[index] or {}, key, rules[terms[3 * index - 1]], fields, ttl)
    granted = capacity(counters[index], terms[3 * index], terms[3 * index + 1], granted)
  end

  local brief = granted == wanted and not terms[1]
  for index = 1, size do
    local counter = counters[index]
    if granted == 0 then
      break
    elseif counter.max == UNLIMITED and not counter.rule.window then
      note_unlimited(counter, terms[3 * index] * granted)
      brief = false
    elseif not counter.reservations then
      take(counter, terms[3 * index], id, granted)
    end
  end

  if brief then
    reply[#reply + 1] = ALL_HELD
  else
    reply[#reply + 1] = granted
    for index = 1, size do
      append_snapshot(reply, counters[index])
    end
  end
end

local terms, size
local at = 1
local keys_used = 0

while input[at] do
  if type(input[at]) == 'table' then
    terms = input[at]
    size = (#terms - 1) / 3
    at = at + 1
  end
  local wanted, id, key = input[at], input[at + 1], KEYS[keys_used + 1]
  local fields, ttl = fetch(key, id)
  if size == 1 and not terms[1] and grant_plainly(key, rules[terms[2]], fields, ttl, terms[3], id, wanted) then
    reply[#reply + 1] = ALL_HELD
  else
    decide(terms, keys_used, id, wanted, fields, ttl)
  end
  at = at + 2
  keys_used = keys_used + size
end
return reply
