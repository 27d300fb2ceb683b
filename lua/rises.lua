-- When counts have raised a budget's usage, which tells how much of a Record they may have found.
--
-- The field rose has "TIME FOUND;" for each of the last minutes with a rise: the time of
-- its last one, and the counter's found before its first. The oldest stands for all earlier ones.
--
-- include: counter

local MAX_RISES, MINUTE = 8, 60000

local function load_rises(counter)
  local rises = {}
  for at, found in string.gmatch(redis.call('HGET', counter.key, 'rose') or '', '(%d+) (%d+);') do
    rises[#rises + 1] = { at = tonumber(at), found = tonumber(found) }
  end
  return rises
end

-- note_rise comes before counter.found goes up.
local function note_rise(counter)
  local rises, now = load_rises(counter), wall_time()
  local last = rises[#rises]
  if last and math.floor(last.at / MINUTE) == math.floor(now / MINUTE) then
    last.at = now
  else
    rises[#rises + 1] = { at = now, found = counter.found }
  end
  if #rises > MAX_RISES then
    rises[2].found = rises[1].found
    table.remove(rises, 1)
  end
  for i, rise in ipairs(rises) do
    rises[i] = string.format('%d %d;', rise.at, rise.found)
  end
  redis.call('HSET', counter.key, 'rose', table.concat(rises))
end

-- found_at returns the counter's found at a time by the caller's clock, which may be a minute
-- ahead. If that is not known it returns LARGEST, so that all of a charge may have been found.
local function found_at(counter, time)
  local rises = time and load_rises(counter) or NONE
  for _, rise in ipairs(rises) do
    if time < rise.at + MINUTE then
      return rise.found
    end
  end
  return rises[1] and counter.found or LARGEST
end
