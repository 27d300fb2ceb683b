-- What running work has reported to a budget so far, in case it never ends.
--
-- Each renewal stores the report in a field beside the reservation, with the time
-- and the counter's found when the work began. The sweep that drops the reservation
-- charges the report. It leaves a note of that for the rest of the period, so that
-- work that does end after all pays only the difference. In the next period it pays in
-- full, so a budget with credits keeps the note for longer, to give back what they paid.
--
-- include: credits

local function progress_field(reservation_field)
  return 'u' .. string.sub(reservation_field, 2)
end

local function store_progress(counter, field, used, found)
  field = progress_field(field)
  if not string.find(redis.call('HGET', counter.key, field) or '', 'charged', 1, true) then
    redis.call('HSET', counter.key, field, string.format('%d %d %d', used, wall_time(), found))
  end
end

-- charge_progress follows the drop of the reservation in field.
local function charge_progress(counter, field)
  field = progress_field(field)
  local used, at, found = string.match(redis.call('HGET', counter.key, field) or '', '^(%d+) (%d+) (%d+)$')
  if used then
    counter.rule.kind.charge(counter, tonumber(used), nil, tonumber(at), tonumber(found))
    redis.call('HSET', counter.key, field, used .. ' ' .. at .. ' charged')
  end
end

-- end_progress removes the progress of a reservation, and returns what a sweep has
-- charged of it, unless the work has ended in a later period.
local function end_progress(counter, field, ended)
  field = progress_field(field)
  local text = redis.call('HGET', counter.key, field)
  if not text then
    return 0
  end
  redis.call('HDEL', counter.key, field)
  local used, at = string.match(text, '^(%d+) (%d+) charged$')
  if used and tonumber(at) < counter.start and counter.start <= (ended or wall_time()) then
    log_take_back(counter, tonumber(used), tonumber(at))
    return 0
  end
  return tonumber(used) or 0
end

-- prune_progress removes an old field whose reservation has gone.
local function prune_progress(counter, field, text)
  local oldest = (counter.start or 0) - (counter.credit and counter.rule.window or 0)
  if (tonumber(string.match(text, '^%d+ (%d+)')) or -1) < oldest
    and not redis.call('HGET', counter.key, 'r' .. string.sub(field, 2)) then
    redis.call('HDEL', counter.key, field)
  end
end
