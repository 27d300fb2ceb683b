-- Ends reservations that hold nothing but room: those of caps and of concurrent
-- limits, and any that is rolled back. One that is not there is left alone, so a
-- replay changes nothing and no key is ever created.
--
-- KEYS     each entry's counter
-- ARGV[1]  JSON, for each entry: one of the actions below and an amount, unless
--          they are those of the entry before; an id; seats. Only commit_shared
--          takes more than one seat
-- Reply    for each entry, the seats that Redis did not hold to the end, as a
--          bit for each position in its seats
--
-- include: number, reservation

local HELD, LOST = 0, 1

local function add(key, field, amount)
  return type(redis.pcall('HINCRBY', key, field, digits(amount))) == 'number'
end

local actions = {}

-- Some of it was created, or none. The rest stays in the bound: the caller may
-- be mistaken, and a recount will find out.
function actions.keep(key, id, seat, kept)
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
function actions.commit(key, id, seat, amount)
  if redis.pcall('HDEL', key, id) == 1 then
    return add(key, 'settled', amount) and HELD or LOST
  end
  return actions.keep(key, id, seat, amount)
end

-- All of each was created, and none has been renewed.
function actions.commit_shared(key, id, seats, amount)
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
function actions.free(key, id, seat)
  local amount = remove(key, id, seat)
  return amount and add(key, 'bound', -amount) and HELD or LOST
end

local input = cjson.decode(ARGV[1])
local reply = {}
local action, amount
local at = 1

for index, key in ipairs(KEYS) do
  if actions[input[at]] then
    action = actions[input[at]]
    amount = input[at + 1]
    at = at + 2
  end
  reply[index] = action(key, input[at], input[at + 1], amount)
  at = at + 2
end
return reply
