-- Corrects an amount that was taken in advance, now that the real one is known:
-- an estimate, or a charge that is rolled back.
--
-- KEYS     each entry's counter
-- ARGV[1]  JSON: the rules
-- ARGV[2]  JSON: a random number, and then an object for each entry:
--            action, rule             one of the actions below; a rule's number
--            amount, used             what was taken; what it comes to
--            id, seat                 a reservation
--            epoch, at                a charge
--            sender, command, step    where its replay record is
-- Reply    for each entry: DONE, or WITH_STATE and the counter's state
--
-- include: state, reservation, replay, charge

local DONE, WITH_STATE = 0, 2 -- 1 is give_back.lua's LOST.

local rules = prepare_all(ARGV[1])
local input = cjson.decode(ARGV[2])
local nonce = input[1]

local actions = {}

-- What was used counts once, whether or not the reservation is still there.
function actions.report(counter, entry)
  if recall(counter, entry.command, entry.step) then
    return DONE
  elseif exists(counter) then
    redis.call('HDEL', counter.key, entry.sender) -- After this a full server takes the other writes.
  elseif entry.used <= (entry.id and 0 or entry.amount) then
    return DONE
  end
  if entry.id then
    local reserved = exists(counter) and remove(counter.key, entry.id, entry.seat) or 0
    counter.bound = math.max(counter.settled, counter.bound - reserved)
    counter.rule.kind.charge(counter, entry.used, nonce)
  else
    correct_charge(counter, entry.amount, entry.used, entry.epoch, entry.at, nonce)
  end
  local record = remember(counter, entry.command, entry.step, 1)
  redis.call('HSET', counter.key, 'bound', digits(counter.bound), entry.sender, record)
  return counter.rule.kind.brief and DONE or WITH_STATE
end

-- A key that a refused request made goes with it, so that refusals fill no memory.
function actions.roll_back(counter, entry)
  local result = actions.report(counter, entry)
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
    counter.rule.kind.refund(counter, entry.amount * granted, epoch, at)
    local record = string.gsub(counter.marker, ',' .. digits(entry.step) .. '=%d+', ',' .. digits(entry.step) .. '=0')
    redis.call('HSET', counter.key, 'bound', digits(counter.bound), entry.sender, record)
  else
    redis.call('HSET', counter.key, entry.sender, remember(counter, entry.command, entry.step, 0))
  end
  return DONE
end

local reply, size = {}, 0
for index, key in ipairs(KEYS) do
  local entry = input[index + 1]
  local counter = load(key, rules[entry.rule], entry.sender)
  size = size + 1
  reply[size] = actions[entry.action](counter, entry)
  if reply[size] == WITH_STATE then
    size = append_state(reply, size, counter, 0)
  end
end
return reply
