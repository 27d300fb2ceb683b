-- Gives blocks: amounts that a process reserves now and hands out by itself.
-- A block is only a small share of the room left, so near the limit there are none.
--
-- KEYS     a counter for each block. Its place is the step's number
-- ARGV[1]  JSON: the rules
-- ARGV[2]  JSON: the sender's field, the command's number, and a random number.
--          Then for each block: a rule's number, the most that is wanted, the
--          longest that it may last, and its id
-- Reply    for each block: its amount, which may be 0; how long it lasts; the
--          counter's state
--
-- include: state, reservation, replay

local SHARE = 8 -- A block is at most the room divided by this.

local rules = prepare_all(ARGV[1])
local input = cjson.decode(ARGV[2])
local sender, command, nonce = input[1], input[2], input[3]

-- size_block returns the amount and the life of the block that the counter can give.
local function size_block(counter, wanted, longest)
  local rule = counter.rule
  local life = math.min(longest, rule.kind.block_life(counter))
  if not rule.static then -- No draw may rest on a recount that is too old.
    life = math.min(life, counter.age and rule.refresh - counter.age or 0)
  end
  local paused = exists(counter) and whole(redis.call('HGET', counter.key, 'paused')) or 0
  if life <= 1 or paused > counter.now then
    return 0, 0
  end
  local room = (counter.max == UNLIMITED and LARGEST or counter.max) - counter.bound
  if rule.shadow and room < SHARE then -- It refuses nobody, and must slow nobody down.
    room = LARGEST - counter.bound
  end
  return math.max(0, math.min(wanted, math.floor(room / SHARE))), life
end

local function take_block(counter, step, amount, life, id)
  local kind = counter.rule.kind
  local ends = counter.now + life
  if counter.max == UNLIMITED and kind.grant_unlimited then
    return -- Unlimited creates hold nothing. They are noted when the block comes back.
  elseif kind.hold then
    kind.hold(counter, amount)
    redis.call('HSET', counter.key, id, format_reservations(amount, counter.now + counter.rule.lease, 'a'))
  else
    kind.charge(counter, amount, nonce, ends - 1)
  end
  local list = split_blocks(counter, counter.blocks, id) .. format_block(id, amount, ends, counter.epoch or 0)
  local record = remember(counter, command, step, amount)
  redis.call('HSET', counter.key, 'bound', digits(counter.bound), 'blocks', list, sender, record)
end

local reply, size = {}, 0
for step, key in ipairs(KEYS) do
  local at = 4 * step
  local id = input[at + 3]
  local counter = load_ledger(load(key, rules[input[at]], sender))
  local amount, life
  if recall(counter, command, step) then
    local _, listed, ends, epoch = split_blocks(counter, counter.blocks, id)
    amount = listed or 0
    life = math.max(0, (ends or 0) - counter.now)
    counter.at = (ends or 1) - 1
    counter.epoch = epoch
  else
    amount, life = size_block(counter, input[at + 1], input[at + 2])
    counter.at = counter.now + life - 1
    if amount > 0 then
      take_block(counter, step, amount, life, id)
    end
  end
  reply[size + 1] = amount
  reply[size + 2] = life
  size = append_state(reply, size + 2, counter, 0)
end
return reply
