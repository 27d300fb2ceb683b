-- What a budget keeps for its credits. Their arithmetic is in internal/credit.
--
-- The field credits is that package's ledger. The field credit has the time until which
-- the last recount's limit holds, the credits' part of that limit, and the times of the
-- boundaries that have passed, the latest first.
--
-- Usually the next recount needs only the new total. It needs the order of the changes once
-- the limit's time is up, a refund has come, or usage from before a boundary. The field log
-- then has the usage at that moment, and ";TIME AMOUNT" for each later change. A recount
-- puts a "|" after those that it has read.
--
-- include: counter

local MAX_CHANGES = 64

local function likely_usage(counter)
  return counter.settled - counter.overlap
end

local function start_log(counter)
  if counter.credit and not counter.log then
    counter.log = digits(likely_usage(counter))
    counter.unsaved = true
  end
end

-- decode_credits needs the usage as it was before any period ended.
local function decode_credits(counter, terms, log)
  local trusted, credit, since, earlier = string.match(terms or '', '^(%d+) (%d+) (%d+)([ %d]*)$')
  counter.boundaries = trusted and trusted .. ' ' .. since .. earlier or ''
  counter.credit = tonumber(credit) or false
  counter.credit_since = tonumber(since) or 0
  counter.log = trusted and string.match(log or '', '^%d.*') or false
  if trusted and tonumber(trusted) <= wall_time() then
    start_log(counter)
    counter.age = false
  end
end

local function parse_changes(text)
  local changes = {}
  for at, amount in string.gmatch(text, ';(%d+) (%-?%d+)') do
    changes[#changes + 1] = { at = tonumber(at), amount = tonumber(amount), place = #changes }
  end
  return changes
end

local function format_change(at, amount)
  return string.format(';%d %d', at, amount)
end

local function boundaries_after(time, boundaries)
  local count = 0
  for boundary in string.gmatch(boundaries, '%d+') do
    count = count + (time < tonumber(boundary) and 1 or 0)
  end
  return count
end

-- shorten leaves at most MAX_CHANGES, and then half, so that it seldom has work. It joins those
-- that are closest in time, but none across a boundary that is known.
local function shorten(text, boundaries)
  if select(2, string.gsub(text, ';', '')) <= MAX_CHANGES then
    return text
  end
  local changes = parse_changes(text)
  table.sort(changes, function(a, b)
    return a.at < b.at or a.at == b.at and a.place < b.place
  end)
  for _, change in ipairs(changes) do
    change.span = boundaries_after(change.at, boundaries)
  end
  while #changes > MAX_CHANGES / 2 do
    local closest, least = nil, math.huge
    for i = 2, #changes do
      local gap = changes[i].at - changes[i - 1].at
      if gap <= least and changes[i].span == changes[i - 1].span then
        closest = i
        least = gap
      end
    end
    changes[closest].amount = math.min(changes[closest].amount + changes[closest - 1].amount, LARGEST)
    table.remove(changes, closest - 1)
  end
  for i, change in ipairs(changes) do
    changes[i] = format_change(change.at, change.amount)
  end
  return table.concat(changes)
end

-- split_log returns what the last recount to begin has read, and the changes since.
local function split_log(log)
  local read = string.match(log, '^.*|') or string.match(log, '^%d+')
  return read, string.sub(log, #read + 1)
end

-- log_change notes a change of the likely usage, if there is a log.
local function log_change(counter, amount, at)
  if counter.log and amount ~= 0 then
    local read, unread = split_log(counter.log)
    counter.log = read .. shorten(unread .. format_change(at or wall_time(), amount), counter.boundaries)
  end
end

-- log_take_back notes that usage has moved out of a period that is over.
local function log_take_back(counter, amount, at)
  start_log(counter)
  log_change(counter, -amount, at)
end

-- has_logged_refund tells if a recount is due. For other changes one comes before a refusal or a read.
local function has_logged_refund(counter)
  return counter.log and string.find(counter.log, ' -', 1, true)
end

-- mark_log_read is for a recount that begins.
local function mark_log_read(counter)
  if counter.log then
    local usage, changes = string.match((string.gsub(counter.log, '|', '')), '^(%d+)(.*)$')
    counter.log = usage .. shorten(changes, counter.boundaries) .. '|'
    redis.call('HSET', counter.key, 'log', counter.log)
  end
end

-- log_after returns the log for the next recount, or false if that needs none.
local function log_after(counter, found, unread)
  local since = tonumber(string.match(found.boundaries, '%d+'))
  local usage, needed = likely_usage(counter), found.trusted <= wall_time()
  for _, change in ipairs(parse_changes(unread)) do
    needed = needed or change.amount < 0 or change.at < since
    if change.at >= counter.start then
      usage = usage - change.amount
    end
  end
  return needed and digits(math.max(0, usage)) .. unread
end

-- store_credits takes a recount's ledger, which is '' if the counter has no credits, and
-- what its count has taken off the usage. It leaves counter.log for the caller to write.
local function store_credits(counter, found, returned)
  local _, unread = split_log(counter.log or '0')
  if counter.log then
    redis.call('HDEL', counter.key, 'log', 'basis', 'other') -- Another process's limit may rest on the old terms.
    counter.log = false
  end
  if found.ledger ~= '' then
    keep_for(counter, found.keep + counter.rule.keep)
    redis.call('HSET', counter.key, 'credits', found.ledger,
      'credit', string.format('%d %d %s', found.trusted, found.credit, found.boundaries))
    counter.log = log_after(counter, found, returned > 0 and unread .. format_change(wall_time(), -returned) or unread)
  elseif counter.credit then
    redis.call('HDEL', counter.key, 'credits', 'credit')
  end
end
