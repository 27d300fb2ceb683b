-- The ways to end a reservation that holds nothing but room: one of a cap or of a
-- concurrent limit, or any that is rolled back. One that is not there is left alone,
-- so a replay changes nothing and no key is ever created.
--
-- Each takes a key, an id, a seat and the amount that was used. Only commit_shared takes
-- more than one seat. It returns a bit for each that Redis did not hold to the end.
--
-- include: number, reservation

local HELD, LOST = 0, 1

local function add(key, field, amount)
  return type(redis.pcall('HINCRBY', key, field, digits(amount))) == 'number'
end

local endings = {}

-- Some of it was created, or none. The rest stays in the bound: the caller may
-- be mistaken, and a recount will find out.
function endings.keep(key, id, seat, kept)
  local amount = remove(key, id, seat)
  if not amount then
    return LOST
  end
  if amount > kept and not add(key, 'freed', amount - kept) then
    redis.call('HSET', key, 'freed', digits(amount - kept))
  end
  return add(key, 'settled', amount) and amount >= kept and HELD or LOST
end

-- All of it was created, and it has had its field to itself. If the HDEL
-- fails, keep tells a lost reservation from a server that refuses to write.
function endings.commit(key, id, seat, amount)
  if redis.pcall('HDEL', key, id) == 1 then
    return add(key, 'settled', amount) and HELD or LOST
  end
  return endings.keep(key, id, seat, amount)
end

-- All of each was created, and none has been renewed.
function endings.commit_shared(key, id, seats, amount)
  local total, _, taken = vacate(key, id, seats)
  if not total or not add(key, 'settled', total) then
    taken = ''
  elseif total == amount * #seats then
    return HELD
  end
  local lost = 0
  for position = 1, #seats do
    if not string.find(taken, string.sub(seats, position, position), 1, true) then
      lost = lost + 2 ^ (position - 1)
    end
  end
  return lost
end

-- The work never ran, or it only held a slot, so the bound can come down.
function endings.free(key, id, seat)
  local amount = remove(key, id, seat)
  return amount and add(key, 'bound', -amount) and HELD or LOST
end
