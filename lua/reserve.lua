-- Grants requests, each on all of its counters or on none.
--
-- Requests for the same amounts on the same counters come as one group, of at
-- most #SEATS, and are granted in order for as long as they fit. A group is a
-- step, whose number is the place of its first key.
--
-- KEYS     the counters of each group in turn
-- ARGV[1]  JSON: the rules
-- ARGV[2]  JSON: the sender's field, the command's number, and a random number.
--          Then for each group: its terms, unless they are those of the group
--          before; how many requests it has; its id. The terms are an array:
--          whether it spends for good, and then for each counter a rule's number,
--          the amount, the serial above which a recount is fresh at any age, and a
--          budget's found when the call began, or -1 if that is now
-- Reply    for each group: how many were granted, and the state of each counter;
--          or ALL_GRANTED and each kind's brief usage, if there is no more to say
--
-- include: state, reservation, replay

local ALL_GRANTED = -1
local SEATS = 'abcdefghijklmnopqrstuvwxyzABCDEF'

local rules = prepare_all(ARGV[1])
local input = cjson.decode(ARGV[2])
local sender, command, nonce = input[1], input[2], input[3]

-- granted_before returns how many of the group an earlier run granted, or nil.
local function granted_before(counter, step)
  if counter.rule.kind.unrecorded then
    local _, _, seats = parse_reservations(counter.marker)
    return #(seats or '')
  end
  local granted, at, epoch = recall(counter, command, step)
  if granted then
    counter.at = at
    counter.epoch = epoch
  end
  return granted
end

-- capacity is how many of the wanted requests the counter can serve.
local function capacity(counter, rule, amount, fresh_after, wanted)
  local age = counter.age
  if not (rule.static or age and (age < rule.refresh or last_recount(counter) > fresh_after)) then
    return 0
  end
  local room = counter.max - counter.bound
  if amount * wanted <= room and room > 0 or counter.max == UNLIMITED or rule.shadow then
    return wanted
  end
  return room > 0 and math.floor(room / amount) or 0
end

local function take(counter, kind, spends, amount, found, granted, id, step)
  if spends or not kind.hold then
    kind.charge(counter, amount * granted, nonce, nil, found >= 0 and found)
    local record = remember(counter, command, step, granted)
    redis.call('HSET', counter.key, 'bound', digits(counter.bound), sender, record)
    return
  end
  kind.hold(counter, amount * granted)
  local seats = granted == 1 and 'a' or string.sub(SEATS, 1, granted)
  local reservations = format_reservations(amount, counter.now + counter.rule.lease, seats)
  redis.call('HSET', counter.key, 'bound', digits(counter.bound), id, reservations)
  if not kind.unrecorded then
    redis.call('HSET', counter.key, sender, remember(counter, command, step, granted))
  end
end

local reply, size = {}, 0
local terms, counters, count

local function decide(step, wanted, id)
  local granted = wanted
  for index = 1, count do
    local rule = rules[terms[4 * index - 2]]
    local counter = load(KEYS[step + index - 1], rule, rule.kind.unrecorded and id or sender, counters[index])
    counters[index] = counter
    counter.at = counter.now
    counter.replayed = counter.marker and granted_before(counter, step)
    if counter.replayed then -- A replay is told what the first run was.
      granted = math.min(granted, counter.replayed)
    else
      granted = capacity(counter, rule, terms[4 * index - 1], terms[4 * index], granted)
    end
  end

  local brief = granted == wanted
  for index = 1, granted > 0 and count or 0 do
    local counter = counters[index]
    local kind = counter.rule.kind
    if counter.max == UNLIMITED and kind.grant_unlimited then
      kind.grant_unlimited(counter, terms[4 * index - 1] * granted)
      brief = false
    elseif not counter.replayed then
      take(counter, kind, terms[1], terms[4 * index - 1], terms[4 * index + 1], granted, id, step)
    end
    brief = brief and is_brief(counter)
  end

  size = size + 1
  reply[size] = brief and ALL_GRANTED or granted
  for index = 1, count do
    local counter = counters[index]
    if brief then
      size = counter.rule.kind.brief(counter, reply, size)
    else
      size = append_state(reply, size, counter, terms[4 * index - 1])
      if granted < wanted then
        pause_blocks(counter, terms[4 * index - 1])
      end
    end
  end
end

local at, step = 4, 1
while input[at] do
  if type(input[at]) == 'table' then
    terms = input[at]
    count = (#terms - 1) / 4
    counters = {} -- Groups with the same terms use the same tables.
    at = at + 1
  end
  decide(step, input[at], input[at + 1])
  at = at + 2
  step = step + count
end
return reply
