-- Grants requests, each on all of its counters or on none.
--
-- Requests for the same amounts on the same counters come as one group, of at
-- most #SEATS, and are granted in order for as long as they fit. A group is a
-- step, whose number is the place of its first key.
--
-- KEYS     for each group: its counters, and then any record for each request
-- ARGV[1]  JSON: the rules
-- ARGV[2]  JSON: the sender's field, the command's number, and a random number.
--          Then for each group: its terms, unless they are those of the group
--          before; how many requests it has; its id. The terms are an array:
--          the options or false, and then for each counter a rule's number,
--          the amount, the serial above which a recount is fresh at any age, and a
--          budget's found when the call began, or -1 if that is now. The options:
--            spend      it charges for good
--            force, at  no limit refuses it; when its usage happened, if not now
--            lease      in place of the rules'
--            guarded    each request has a record
-- ARGV[3..]  the guard of each record
-- Reply    how many groups the short path has granted, and the brief usage of each.
--          For each further group: with records, for each request 0 or the record that
--          stops it. Then, unless all are stopped: how many of the others were granted,
--          and the state of each counter; or ALL_GRANTED and each kind's brief usage,
--          if there is no more to say; or AHEAD
--
-- include: number, server, cap_usage

local ALL_GRANTED, AHEAD = -1, -2
local MOST_AHEAD = 60000
local SEATS = 'abcdefghijklmnopqrstuvwxyzABCDEF'

-- The reply so far, the terms in force, and the places in the input and in KEYS.
local progress = { rules = cjson.decode(ARGV[1]), input = cjson.decode(ARGV[2]), reply = { 0 }, at = 4, step = 1 }

-- The short path, for the usual group: one cap that was counted lately, and that has
-- room for all. It only ever grants. From the first group that is in any doubt, the
-- rest of the script decides. A missing or broken field is such a doubt: it raises an error.
local function grant_usual()
  local call, match, format, type, keys = redis.call, string.match, string.format, type, KEYS
  local input, reply, size, at, step = progress.input, progress.reply, 1, progress.at, progress.step
  local rule, pattern, amount, layout
  while input[at] do
    if type(input[at]) == 'table' then
      local terms = input[at]
      progress.terms = terms
      rule = progress.rules[terms[2]]
      amount = terms[3]
      at = at + 1
      if #terms > 5 or terms[1] or rule.kind ~= 'cap' or rule.static or rule.since or rule.outage or amount == 0 then
        return
      end
      pattern = basis_pattern(rule)
      layout = digits(amount) .. ' %d %s'
    end
    local key, wanted, id = keys[step], input[at], input[at + 1]
    local fields = rule.observed and call('HMGET', key, 'clock', 'bound', 'basis', id, 'settled', 'freed', 'doubled')
      or call('HMGET', key, 'clock', 'bound', 'basis', id)
    local clock, before, ttl = fields[1] + 0, fields[2] + 0, call('PTTL', key)
    local began, max = match(fields[3], pattern)
    local now, bound = clock - ttl, before + amount * wanted
    local age = now - began
    max = rule.max or max + 0
    if fields[4] or before < 0 or clock > LARGEST or (clock + before) % 1 ~= 0
      or ttl <= rule.lease or age < 0 or age >= rule.ahead or bound > max then
      return
    end
    call('HSET', key, 'bound', format('%d', bound),
      id, format(layout, now + rule.lease, wanted == 1 and 'a' or string.sub(SEATS, 1, wanted)))
    if rule.observed then
      size = brief_cap(reply, size, max, bound, fields)
    end
    at = at + 2
    step = step + 1
    progress.at = at
    progress.step = step
  end
end

pcall(grant_usual)
progress.reply[1] = progress.step - 1
if not progress.input[progress.at] then
  return progress.reply
end

-- include: state, reservation, replay, record

local rules, input, terms = prepare_all(progress.rules), progress.input, progress.terms
local reply, size, at, step = progress.reply, #progress.reply, progress.at, progress.step
local sender, command, nonce = input[1], input[2], input[3]

-- granted_before returns how many of the group an earlier run granted, or nil.
local function granted_before(counter)
  if counter.rule.kind.unrecorded then
    local _, _, seats = parse_reservations(counter.marker)
    return #(seats or '')
  end
  local granted, charged_at, epoch = recall(counter, command, step)
  if granted then
    counter.at = charged_at
    counter.epoch = epoch
  end
  return granted
end

-- capacity is how many of the wanted requests the counter can serve.
local function capacity(counter, rule, amount, fresh_after, wanted, force)
  local age = counter.age
  if not (rule.static or age and (age < rule.refresh or last_recount(counter) > fresh_after)) then
    return 0
  end
  local room = counter.max - counter.bound
  if amount * wanted <= room and room > 0 or counter.max == UNLIMITED or rule.shadow or force then
    return wanted
  end
  return room > 0 and math.floor(room / amount) or 0
end

-- charge_past charges usage that has already happened. It returns false if the window or
-- period began after that.
local function charge_past(counter, kind, amount, happened)
  local age = happened and math.max(0, wall_time() - happened)
  if kind.charge_past then
    return kind.charge_past(counter, amount, age, nonce)
  elseif age and age >= counter.rule.window then
    return false
  end
  kind.charge(counter, amount, nonce)
  return true
end

-- take returns what it did, for a stamp.
local function take(counter, kind, options, amount, found, granted, id)
  if options.force then
    if not charge_past(counter, kind, amount * granted, options.at) then
      if counter.log then -- Its credits may have been charged all the same.
        redis.call('HSET', counter.key, sender, remember(counter, command, step, granted))
      end
      return false
    end
  elseif options.spend or not kind.hold then
    kind.charge(counter, amount * granted, nonce, nil, found >= 0 and found)
  else
    kind.hold(counter, amount * granted)
    local seats = granted == 1 and 'a' or string.sub(SEATS, 1, granted)
    local reservations = format_reservations(amount, lease_for(counter, options.lease), seats)
    redis.call('HSET', counter.key, 'bound', digits(counter.bound), id, reservations)
    if not kind.unrecorded then
      redis.call('HSET', counter.key, sender, remember(counter, command, step, granted))
    end
    return 'leased'
  end
  redis.call('HSET', counter.key, 'bound', digits(counter.bound), sender, remember(counter, command, step, granted))
  return 'charged'
end

local counters, count = {}, (#terms - 1) / 4
local next_guard = 3

-- open_records replies for each request, and returns the records of those that may go on.
local function open_records(wanted)
  local records = {}
  for index = 1, wanted do
    local record = open_record(KEYS[step + count + index - 1], ARGV[next_guard])
    next_guard = next_guard + 1
    size = size + 1
    reply[size] = record.found or 0
    if not record.found then
      records[#records + 1] = record
    end
  end
  return records
end

local function save_records(records, granted, id)
  for position = 1, granted do
    local stamps, seat = '', string.sub(SEATS, position, position)
    for index = 1, count do
      stamps = stamps .. stamp(counters[index], counters[index].did, id, seat)
    end
    save_record(records[position], stamps)
  end
end

local function decide(wanted, id, options, records)
  local granted = wanted
  for index = 1, count do
    local rule = rules[terms[4 * index - 2]]
    local counter = load(KEYS[step + index - 1], rule, rule.kind.unrecorded and id or sender, counters[index])
    counters[index] = counter
    counter.at = counter.now
    counter.replayed = counter.marker and granted_before(counter)
    if counter.replayed then
      -- A replay is told what the first run was. Records have stopped those that it granted.
      granted = records and 0 or math.min(granted, counter.replayed)
    else
      granted = capacity(counter, rule, terms[4 * index - 1], terms[4 * index], granted, options.force)
    end
  end

  local brief = granted == wanted
  for index = 1, granted > 0 and count or 0 do
    local counter = counters[index]
    local kind = counter.rule.kind
    counter.did = false
    if counter.max == UNLIMITED and kind.grant_unlimited then
      kind.grant_unlimited(counter, terms[4 * index - 1] * granted)
      brief = false
    elseif not counter.replayed then
      counter.did = take(counter, kind, options, terms[4 * index - 1], terms[4 * index + 1], granted, id)
      if not counter.did then
        counter.epoch = false -- The reply's ticket has nothing to refund.
      end
    elseif options.at and options.at < (counter.start or 0) then
      counter.epoch = false
    end
    brief = brief and is_brief(counter)
  end
  if records then
    save_records(records, granted, id)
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

while input[at] do
  if type(input[at]) == 'table' then
    terms = input[at]
    count = (#terms - 1) / 4
    counters = {} -- Groups with the same terms use the same tables.
    at = at + 1
  end
  local options, wanted = terms[1] or NONE, input[at]
  local records = options.guarded and open_records(wanted)
  local going_on = records and #records or wanted
  if going_on > 0 and options.at and options.at > wall_time() + MOST_AHEAD then
    size = size + 1
    reply[size] = AHEAD
  elseif going_on > 0 then
    decide(going_on, input[at + 1], options, records)
  end
  at = at + 2
  step = step + count + (records and wanted or 0)
end
return reply
