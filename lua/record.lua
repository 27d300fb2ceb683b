-- The records of request IDs. A step on counters runs only if its record has the version
-- that the caller has read, and then replaces it. So a replay changes nothing.
--
-- A key is a string: its clock, and then a line for each limiter that has used the ID:
--
--   NAMES ENDS VERSION WRITTEN WALL STAMPS BODY
--
-- As for a counter, the key's time is its clock less its TTL. ENDS and WRITTEN are in that
-- time. The body is the caller's. The stamps are what only the script knew of each counter.
--
-- A guard is one argument: EXPECT VERSION KEEP NAMES OWNERS BODY.
--
-- include: number, server

local NO_RECORD = '-'

local function shares_name(names, owners)
  for name in string.gmatch(names, '[^,]+') do
    if string.find(owners, ',' .. name .. ',', 1, true) then
      return true
    end
  end
  return false
end

-- open_record reads a key for a guard. record.found is false if the version is the
-- expected one, and otherwise the text to reply with: the key's time, and any line.
local function open_record(key, guard)
  local expect, version, keep, names, owners, body = string.match(guard, '^(%S+) (%S+) (%d+) (%S+) (%S+) (.*)$')
  local record = {
    key = key, version = version, keep = keep + 0, names = names, body = body,
    ttl = 0, now = 0, others = '', others_end = 0, found = false,
  }
  local own_line, own_version = '', NO_RECORD
  local text = redis.pcall('GET', key)
  if type(text) == 'string' then
    record.ttl = redis.call('PTTL', key)
    record.now = math.max(0, (whole(string.match(text, '^%d+')) or 0) - record.ttl)
    for line, its_names, ends, its_version in string.gmatch(text, '\n((%S+) (%d+) (%S+) [^\n]*)') do
      if ends + 0 > record.now and own_line == '' and shares_name(its_names, owners) then
        own_line = line
        own_version = its_version
      elseif ends + 0 > record.now then
        record.others = record.others .. '\n' .. line
        record.others_end = math.max(record.others_end, ends + 0)
      end
    end
  end
  if own_version ~= expect then
    record.found = digits(record.now) .. ' ' .. own_line
  end
  return record
end

-- stamp describes what a step did on a counter: 'leased', 'charged' or nothing.
local function stamp(counter, did, id, seat)
  if did == 'leased' then
    return string.format('%s:%s,%d;', id, seat, counter.found or 0)
  elseif did == 'charged' then
    return string.format('%d,%d,%d;', counter.epoch or 0, counter.at, counter.reset or 0)
  end
  return ';'
end

local function save_record(record, stamps)
  local ends = record.now + record.keep
  local clock = math.max(ends, record.others_end)
  local head = string.format('\n%s %d %s %d %d ;%s ',
    record.names, ends, record.version, record.now, wall_time(), stamps)
  redis.call('SET', record.key, digits(clock) .. record.others .. head .. record.body, 'PX', digits(clock - record.now))
end
