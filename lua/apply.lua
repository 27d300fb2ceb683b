-- Makes any change to counters that is no grant and no recount. Each entry counts once.
--
-- KEYS     each entry's counter
-- ARGV[1]  JSON: the rules
-- ARGV[2]  JSON: a random number, and then an object for each entry:
--            action, rule             one of the actions below; a rule's number
--            amount, used             what was taken; what it comes to
--            id, seat                 a reservation, or a block's id
--            epoch, at                a charge
--            found, ended             a budget's found when the work began; the time
--                                     at which it ended, unless that is now
--            sender, command, step    where its replay record is
--          and what the comment on its action names. An entry with guards, a number, is
--          instead the record of an ID, which guards that many entries after it
-- ARGV[3..]  the guard of each record
-- Reply    for each entry: DONE or LOST, or that plus WITH_STATE and then the counter's state.
--          For a record: 0, or the record that stops its entries, which then have no reply
--
-- include: state, endings, replay, returns, progress, record

local DONE, WITH_STATE = 0, 2

local rules = prepare_all(cjson.decode(ARGV[1]))
local input = cjson.decode(ARGV[2])
local nonce = input[1]

-- Added to the recorded result of an entry that did not say when its work ended.
local UNDATED = 10

-- once runs change, unless an earlier delivery has, and returns its result.
local function once(counter, entry, change)
  local result, _, epoch = recall(counter, entry.command, entry.step)
  if result then
    if result >= UNDATED and entry.ended and entry.ended < (counter.start or 0) then
      -- The first try ran late, and took its work for this period's.
      counter.rule.kind.refund(counter, entry.used, epoch)
      redis.call('HSET', counter.key, entry.sender, amend(counter, entry.step, result - UNDATED))
    end
    return result % UNDATED >= WITH_STATE and result % UNDATED or DONE
  elseif exists(counter) then
    redis.call('HDEL', counter.key, entry.sender) -- After this a full server takes the other writes.
  end
  result = change(counter, entry)
  if exists(counter) then
    local record = remember(counter, entry.command, entry.step, entry.ended and result or result + UNDATED)
    redis.call('HSET', counter.key, 'bound', digits(counter.bound), entry.sender, record)
  end
  return result
end

-- What was used counts, whether or not the reservation is still there.
local function settle_budget(counter, entry)
  local kind, reserved, charged = counter.rule.kind, nil, 0
  if entry.id and exists(counter) then
    reserved = remove(counter.key, entry.id, entry.seat)
    charged = end_progress(counter, own_field(entry.id, entry.seat), entry.ended)
    counter.bound = math.max(counter.settled, counter.bound - (reserved or 0))
  end
  if entry.used < charged then
    kind.refund(counter, charged - entry.used, counter.epoch, nil, entry.ended)
  else
    kind.charge(counter, entry.used - charged, nonce, entry.ended, entry.found)
  end
  return entry.id and not reserved and LOST + WITH_STATE or WITH_STATE
end

local function settle_charge(counter, entry)
  correct_charge(counter, entry.amount, entry.used, entry.epoch, entry.at, nonce)
  return counter.rule.kind.brief and DONE or WITH_STATE
end

-- These are given the loaded counter, and key_actions only its key.
local actions, key_actions = {}, {}

-- Replaces what was taken in advance with what was really used.
function actions.commit(counter, entry)
  if not exists(counter) and entry.used <= (entry.id and 0 or entry.amount) then
    return DONE
  end
  local estimated = counter.rule.kind.hold and (entry.id or entry.amount == 0)
  counter.did = entry.action == 'commit' and (estimated or entry.used > entry.amount) and 'charged'
  return once(counter, entry, estimated and settle_budget or settle_charge)
end

-- Gives back a charge for work that was done. Its record has it count once.
function actions.refund(counter, entry)
  local kind = counter.rule.kind
  if not exists(counter) then
    return DONE
  elseif kind.take_back then
    kind.take_back(counter, entry.amount, entry.epoch, entry.reset)
    return WITH_STATE
  end
  kind.refund(counter, entry.amount, entry.epoch, entry.at)
  redis.call('HSET', counter.key, 'bound', digits(counter.bound))
  return DONE
end

-- Moves a budget's charge into the period in which its work has ended. Its record has it count once.
function actions.redate(counter, entry)
  counter.did = entry.epoch < counter.start and counter.start <= (entry.ended or wall_time()) and 'charged'
  if counter.did then
    log_take_back(counter, entry.amount, counter.start - 1)
    counter.rule.kind.charge(counter, entry.amount, nonce, entry.ended, entry.found)
  end
  return DONE
end

-- Restarts a lease, and folds the reservation later_id, later_seat into it. used is a
-- budget's report so far, or -1. One that was dropped stays dropped: its slot may have
-- gone to someone else.
function actions.renew(counter, entry)
  local key, rule, field = counter.key, counter.rule, own_field(entry.id, entry.seat)
  local first = exists(counter) and remove(key, entry.id, entry.seat)
  -- A record lists only the first from now on, so the later one takes its place if that is lost.
  local later = exists(counter) and (first or entry.guarded) and entry.later_id
    and remove(key, entry.later_id, entry.later_seat)
  if not first and not later then
    return LOST
  end
  local amount = (first or 0) + (later or 0)
  if entry.used > amount then -- It will cost at least that, so others must not have it.
    local bound = counter.bound
    rule.kind.hold(counter, entry.used - amount)
    amount = amount + counter.bound - bound
    redis.call('HSET', key, 'bound', digits(counter.bound))
  end
  if entry.used >= 0 then
    store_progress(counter, field, entry.used, entry.found)
  end
  -- It leaves its group, so that it keeps no abandoned neighbour alive.
  redis.call('HSET', key, field, format_reservations(amount, lease_for(counter, entry.lease), entry.seat))
  return first and DONE or LOST
end

-- A budget was seen with more, on another server or under another key, in the period
-- from start to ends. A repeat changes nothing.
function actions.restore(counter, entry)
  local lowered = math.max(counter.reset or -1, counter.refunded_at > 0 and counter.refunded_at or -1)
  if (entry.server == 0 or entry.server ~= server_number()) and lowered < (entry.ended or 0) then
    counter.rule.kind.restore(counter, entry.used, entry.start, entry.ends)
  end
  if entry.id and exists(counter) then -- One reservation stands for the estimates that are open there.
    counter.bound = math.max(counter.settled, counter.bound - (remove(counter.key, entry.id, entry.seat) or 0))
    if entry.amount > 0 then
      counter.rule.kind.hold(counter, entry.amount)
      redis.call('HSET', counter.key, 'due', '0',
        entry.id, format_reservations(entry.amount, counter.now + entry.at, entry.seat))
    end
    redis.call('HSET', counter.key, 'bound', digits(counter.bound))
  end
  return WITH_STATE
end

local function add_lingering(counter, amount, ends)
  local total = math.max(0, math.min(counter.lingering + amount, LARGEST))
  redis.call('HSET', counter.key, 'lingering', string.format('%d %d', total, math.max(counter.linger_ends, ends)))
  return DONE
end

-- A create has failed, but its write may still land. Its slots are kept for a tenth
-- of a lease, and the field lingering tells those who lack them to wait.
function actions.linger(counter, entry)
  return exists(load_ledger(counter)) and once(counter, entry, function()
    local ends = counter.now + math.ceil(counter.rule.lease / 10)
    local amount = entry.id and remove(counter.key, entry.id, entry.seat)
    if amount then
      redis.call('HSET', counter.key, own_field(entry.id, entry.seat), format_reservations(amount, ends, entry.seat),
        'due', digits(math.min(counter.due, ends)))
    end
    return add_lingering(counter, entry.amount, ends + counter.rule.timeout)
  end) or DONE
end

function actions.end_linger(counter, entry)
  return exists(load_ledger(counter)) and once(counter, entry, function()
    return add_lingering(counter, -entry.amount, 0)
  end) or DONE
end

-- A key that a refused request made goes with it, so that refusals fill no memory.
function actions.roll_back(counter, entry)
  local result = actions.commit(counter, entry)
  if entry.at == 0 and entry.epoch == counter.epoch and counter.bound == 0 and counter.rule.static then
    redis.call('UNLINK', counter.key)
  end
  return result
end

-- The reply to a group's charge never came. If the step ran it is undone, and if
-- it comes late it is taken for a replay of one that granted nothing.
function actions.revoke(counter, entry)
  local granted, at, epoch = recall(counter, entry.command, entry.step)
  if granted == 0 or not exists(counter) then
    return DONE
  end
  if granted then
    if entry.ended then -- It was recorded in the bucket of its own time, or on its credits.
      at = math.min(at, counter.now - (wall_time() - entry.ended))
    end
    counter.rule.kind.refund(counter, entry.amount * granted, epoch, at, entry.ended)
    redis.call('HSET', counter.key, 'bound', digits(counter.bound), entry.sender, amend(counter, entry.step, 0))
  else
    redis.call('HSET', counter.key, entry.sender, remember(counter, entry.command, entry.step, 0))
  end
  return DONE
end

-- how names one of the endings.
function key_actions.remove(key, entry)
  return endings[entry.how](key, entry.id, entry.seat, entry.used)
end

function key_actions.give_back(key, entry)
  return give_back(key, rules[entry.rule], entry, nonce) and DONE or LOST
end

-- Notes a delete. The bound stays: freed only makes a recount worth running, so
-- a repeated or mistaken release admits nobody.
function key_actions.release(key, entry)
  local fields = redis.pcall('HMGET', key, 'bound', 'freed')
  if fields[1] then
    redis.call('HSET', key, 'freed', digits(math.min((whole(fields[2]) or 0) + entry.amount, LARGEST)))
  end
  return DONE
end

-- HDEL works on a full server.
local function forget(key, ...)
  if redis.call('TYPE', key).ok == 'hash' then
    redis.call('HDEL', key, ...)
  end
  return DONE
end

-- A running recount may have read the old state, so it loses its lock.
function key_actions.expire(key)
  return forget(key, 'basis', 'other', 'recount')
end

function key_actions.expire_others(key)
  return forget(key, 'other')
end

function key_actions.reset(key, entry)
  local counter = rules[entry.rule].credits and load(key, rules[entry.rule])
  if counter and counter.log then -- What an earlier period has drawn from credits stands.
    counter.rule.kind.hold(counter, 0)
  end
  forget(key, 'basis', 'other', 'recount', 'resets', 'epoch', 'period')
  if type(redis.pcall('HGET', key, 'peak')) == 'string' then
    -- No process may restore what it saw of a budget before this, or refund what it was charged.
    redis.call('HSET', key, 'reset', digits(math.max(wall_time(), (whole(redis.call('HGET', key, 'reset')) or 0) + 1)))
  end
  return DONE
end

local reply, size = {}, 0

-- apply returns the entry's stamp, if one is wanted.
local function apply(index, stamped)
  local key, entry = KEYS[index], input[index + 1]
  size = size + 1
  if key_actions[entry.action] then
    reply[size] = key_actions[entry.action](key, entry)
    return stamp()
  end
  local counter = load(key, rules[entry.rule], entry.sender)
  counter.at = counter.now
  entry.guarded = stamped
  reply[size] = actions[entry.action](counter, entry)
  if reply[size] >= WITH_STATE then
    size = append_state(reply, size, counter, 0)
  end
  return stamped and stamp(counter, counter.did)
end

local index, next_guard = 1, 3
while KEYS[index] do
  local guarded = input[index + 1].guards
  if guarded then
    local record = open_record(KEYS[index], ARGV[next_guard])
    next_guard = next_guard + 1
    size = size + 1
    reply[size] = record.found or 0
    if not record.found then
      if record.ttl > 0 then -- After this a full server takes the other writes.
        redis.call('PEXPIRE', record.key, digits(record.ttl))
      end
      local stamps = ''
      for entry = index + 1, index + guarded do
        stamps = stamps .. apply(entry, true)
      end
      save_record(record, stamps)
    end
  else
    apply(index)
  end
  index = index + 1 + (guarded or 0)
end
return reply
