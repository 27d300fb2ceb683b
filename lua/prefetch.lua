-- Gives blocks: amounts that a process reserves now and hands out by itself.
-- A block is only a small share of the room left, so near the limit there are none.
--
-- KEYS     a counter for each block. Its place is the step's number
-- ARGV[1]  JSON: the rules
-- ARGV[2]  JSON: the sender's field, the command's number, and a random number.
--          Then for each block: a rule's number, the most that is wanted, the
--          longest that it may last, and its id
-- Reply    for each block: its amount. Unless that is 0: how long it lasts, and
--          then BRIEF and the kind's brief usage, or WITH_STATE and the counter's state
--
-- include: state, reservation, replay

local BRIEF, WITH_STATE = 0, 1
local SHARE = 8 -- A block is at most the room divided by this.

local rules = prepare_all(cjson.decode(ARGV[1]))
local input = cjson.decode(ARGV[2])
local sender, command, nonce = input[1], input[2], input[3]

-- size_block returns the amount and the life of the block that the counter can give.
local function size_block(counter, paused, wanted, longest)
  local rule = counter.rule
  local life = math.min(longest, rule.kind.block_life(counter))
  if not rule.static then -- No draw may rest on a recount that is too old.
    life = math.min(life, counter.age and rule.refresh - counter.age or 0)
  end
  if life <= 1 or paused > counter.now then
    return 0, 0
  end
  local room = (counter.max == UNLIMITED and LARGEST or counter.max) - counter.bound
  if rule.shadow and room < SHARE then -- It refuses nobody, and must slow nobody down.
    room = LARGEST - counter.bound
  end
  return math.max(0, math.min(wanted, math.floor(room / SHARE))), life
end

-- add_block returns the counter's list with one more block. Those that are a lease
-- overdue are left out, and count as drawn.
local function add_block(counter, id, amount, ends)
  local list = ''
  for entry, due in string.gmatch(counter.blocks, '(%S+ %d+ (%d+) %d+;)') do
    if due + counter.rule.lease > counter.now then
      list = list .. entry
    end
  end
  return string.format('%s%s %d %d %d;', list, id, amount, ends, counter.epoch or 0)
end

local function take_block(counter, step, amount, life, id)
  local kind = counter.rule.kind
  local ends = counter.now + life
  if counter.max == UNLIMITED and kind.grant_unlimited then
    return -- Unlimited creates hold nothing. They are noted when the block comes back.
  elseif kind.hold then
    kind.hold(counter, amount)
  else
    kind.charge(counter, amount, nonce, ends - 1)
  end
  local list, record = add_block(counter, id, amount, ends), remember(counter, command, step, amount)
  if kind.hold then
    redis.call('HSET', counter.key, 'bound', digits(counter.bound), 'blocks', list, sender, record,
      id, format_reservations(amount, counter.now + counter.rule.lease, 'a'))
  else
    redis.call('HSET', counter.key, 'bound', digits(counter.bound), 'blocks', list, sender, record)
  end
end

local reply, size = {}, 0
local counters = {} -- Blocks of one rule use the same table.
for step, key in ipairs(KEYS) do
  local at = 4 * step
  local id = input[at + 3]
  local counter = load(key, rules[input[at]], sender, counters[input[at]])
  counters[input[at]] = counter
  local fields = exists(counter) and redis.call('HMGET', key, 'blocks', 'paused') or NONE
  counter.blocks = fields[1] or ''
  local amount, life
  if recall(counter, command, step) then
    local _, listed, ends, epoch = remove_block(counter.blocks, id)
    amount = listed or 0
    life = math.max(0, (ends or 0) - counter.now)
    counter.at = (ends or 1) - 1
    counter.epoch = epoch
  else
    amount, life = size_block(counter, whole(fields[2]) or 0, input[at + 1], input[at + 2])
    counter.at = counter.now + life - 1
    if amount > 0 then
      take_block(counter, step, amount, life, id)
    end
  end
  size = size + 1
  reply[size] = amount
  if amount > 0 then
    reply[size + 1] = life
    if counter.max ~= UNLIMITED and is_brief(counter) then
      reply[size + 2] = BRIEF
      size = counter.rule.kind.brief(counter, reply, size + 2)
    else
      reply[size + 2] = WITH_STATE
      size = append_state(reply, size + 2, counter, 0)
    end
  end
end
return reply
