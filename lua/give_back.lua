-- Takes back what was not drawn from blocks. Each entry has totals, so order and
-- repeats don't matter.
--
-- KEYS     each block's counter
-- ARGV[1]  JSON: the rules
-- ARGV[2]  JSON: a random number. Then for each block: a rule's number; its id, or
--          false if it held nothing; the amount that was drawn; and for a cap, how
--          much of that is still running, and how much has failed since the last time
-- Reply    for each block: LOST or DONE
--
-- include: kinds, blocks, reservation, charge

local DONE, LOST = 0, 1

local rules = prepare_all(ARGV[1])
local input = cjson.decode(ARGV[2])
local nonce = input[1]

local function save_list(key, list)
  redis.call('HDEL', key, 'blocks') -- After this a full server takes the other writes.
  if list ~= '' then
    redis.call('HSET', key, 'blocks', list)
  end
end

-- A cap's block goes on holding only the creates that are running, with a new
-- lease. Only that needs the whole counter, which is slow to load.
local function settle_reserved(key, rule, id, drawn, running, failed)
  local fields = redis.pcall('HMGET', key, 'bound', 'settled', 'freed', 'blocks', id)
  local bound, settled = whole(fields[1]), whole(fields[2])
  local counter = running > 0 and load(key, rule)
  if not bound or not settled or settled > bound or counter and not exists(counter) then
    return LOST
  end
  local list, listed = remove_block(fields[4] or '', id)
  local held = parse_reservations(fields[5])
  if not held then
    if listed then
      save_list(key, list)
    end
    return LOST
  end

  local kept = math.min(held, drawn) -- After the first time it holds no more than was drawn.
  running = math.min(running, kept)
  local ended = kept - running
  redis.call('HDEL', key, id)
  if running > 0 then
    rule.kind.hold(counter, 0)
    redis.call('HSET', key, id, format_reservations(running, counter.now + rule.lease, 'a'))
  end
  redis.call('HSET', key, 'bound', digits(bound - held + kept), 'settled', digits(settled + ended), 'blocks', list)
  if failed > 0 then
    redis.call('HSET', key, 'freed', digits((whole(fields[3]) or 0) + math.min(failed, ended)))
  end
  return DONE
end

local function settle_charged(counter, id, drawn)
  local list, amount, ends, epoch = remove_block(redis.call('HGET', counter.key, 'blocks') or '', id)
  if amount then
    save_list(counter.key, list)
    correct_charge(counter, amount, drawn, epoch, ends - 1, nonce)
    redis.call('HSET', counter.key, 'bound', digits(counter.bound))
  end
end

local function give_back(key, rule, id, drawn, running, failed)
  if id and rule.kind.hold then
    return settle_reserved(key, rule, id, drawn, running, failed)
  end
  local counter = load(key, rule)
  if not exists(counter) then
    return LOST
  elseif id then
    settle_charged(counter, id, drawn)
  else
    rule.kind.grant_unlimited(counter, drawn)
  end
  return exists(counter) and DONE or LOST
end

local reply = {}
for index, key in ipairs(KEYS) do
  local at = 5 * index - 3
  reply[index] = give_back(key, rules[input[at]], input[at + 1], input[at + 2], input[at + 3], input[at + 4])
end
return reply
