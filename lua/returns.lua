-- Takes back what was not used of a charge or a block.
--
-- include: kinds, blocks, reservation

-- correct_charge turns a charge of amount into one of used. More goes to the window
-- that is current, and less never frees a later one.
local function correct_charge(counter, amount, used, epoch, at, nonce)
  local kind = counter.rule.kind
  if used > amount then
    kind.charge(counter, used - amount, nonce)
  else
    kind.refund(counter, amount - used, epoch, at)
  end
end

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
    return false
  end
  local list, listed = remove_block(fields[4] or '', id)
  local held = parse_reservations(fields[5])
  if not held then
    if listed then
      save_list(key, list)
    end
    return false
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
  return true
end

local function settle_charged(counter, id, drawn, nonce)
  local list, amount, ends, epoch = remove_block(redis.call('HGET', counter.key, 'blocks') or '', id)
  if amount then
    save_list(counter.key, list)
    correct_charge(counter, amount, drawn, epoch, ends - 1, nonce)
    redis.call('HSET', counter.key, 'bound', digits(counter.bound))
  end
end

-- give_back reports whether the block was still there. The block has an id, unless it held
-- nothing, and totals, so that order and repeats don't matter: used, and for a cap how much
-- of that is running, and how much has failed since the last time.
local function give_back(key, rule, block, nonce)
  if block.id and rule.kind.hold then
    return settle_reserved(key, rule, block.id, block.used, block.running, block.failed)
  end
  local counter = load(key, rule)
  if not exists(counter) then
    return false
  elseif block.id then
    settle_charged(counter, block.id, block.used, nonce)
  else
    rule.kind.grant_unlimited(counter, block.used)
  end
  return exists(counter)
end
