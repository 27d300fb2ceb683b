-- The fields that hold reservations.
--
-- Requests that are granted together share one field of the counter, named by
-- their group's id, so that a crowd costs about as much as one request. It holds
-- the amount of each, their deadline, and a letter, the seat, for each that is
-- still in flight. A renewed reservation has moved to a field of its own.

local function parse_reservations(text)
  local amount, deadline, seats = string.match(type(text) == 'string' and text or '', '^(%d+) (%d+) (%a+)$')
  return tonumber(amount), tonumber(deadline), seats
end

local function format_reservations(amount, deadline, seats)
  return string.format('%d %d %s', amount, deadline, seats)
end

local function own_field(id, seat)
  return id .. ':' .. seat
end

-- vacate takes seats out of a field. If any was there, it returns the amount of
-- them all, their deadline, and the seats that the field had.
local function vacate(key, field, seats)
  local amount, deadline, taken = parse_reservations(redis.pcall('HGET', key, field))
  local rest, count = string.gsub(taken or '', '[' .. seats .. ']', '')
  if count == 0 then
    return nil
  end
  -- A full server refuses an HSET only as a script's first write.
  redis.call('HDEL', key, field)
  if rest ~= '' then
    redis.call('HSET', key, field, format_reservations(amount, deadline, rest))
  end
  return amount * count, deadline, taken
end

-- remove takes one reservation out, wherever it is, and returns its amount.
local function remove(key, id, seat)
  return vacate(key, own_field(id, seat), seat) or vacate(key, id, seat)
end
