-- What a budget keeps for its credits. Their arithmetic is in internal/credit.
--
-- The field credits is that package's ledger. The field credit has the time until which
-- the last recount's limit holds, and the credits' part of that limit. Once that time has
-- passed, or a refund has come, the field closed has the usage at that moment, and then
-- ";TIME AMOUNT" for each later change, until the next recount.
--
-- include: counter

local MAX_LATE = 64

local function close_terms(counter)
  if not counter.closed then
    counter.closed = digits(counter.settled - counter.overlap)
    counter.unsaved = true
  end
end

-- decode_credits needs the usage as it was before any period ended.
local function decode_credits(counter, terms, closed)
  local trusted, credit = string.match(terms or '', '^(%d+) (%d+)$')
  counter.credit = tonumber(credit) or false
  counter.closed = trusted and closed or false
  if trusted and tonumber(trusted) <= wall_time() then
    close_terms(counter)
  end
  if counter.closed then
    counter.age = false
  end
end

-- shorten joins the two neighbours in a log that are closest in time, since a boundary is
-- least likely to lie between them.
local function shorten(log)
  local entries, closest, least = {}, nil, math.huge
  for at, amount in string.gmatch(log, ';(%d+) (%-?%d+)') do
    entries[#entries + 1] = { at = tonumber(at), amount = tonumber(amount) }
  end
  for i = 2, #entries do
    local gap = math.abs(entries[i].at - entries[i - 1].at)
    if gap <= least then
      closest = i
      least = gap
    end
  end
  entries[closest].amount = math.min(entries[closest].amount + entries[closest - 1].amount, LARGEST)
  table.remove(entries, closest - 1)
  for i, entry in ipairs(entries) do
    entries[i] = string.format(';%d %d', entry.at, entry.amount)
  end
  return string.match(log, '^[^;]*') .. table.concat(entries)
end

-- note_late logs a change of usage, if no limit is trusted.
local function note_late(counter, amount, at)
  if not counter.closed or amount == 0 then
    return
  end
  counter.closed = counter.closed .. string.format(';%d %d', at or wall_time(), amount)
  local _, entries = string.gsub(counter.closed, ';%d+ %-?%d+', '')
  if entries > MAX_LATE then
    counter.closed = shorten(counter.closed)
  end
end

-- store_credits takes a recount's ledger, which is '' if the counter has no credits.
local function store_credits(counter, found)
  if counter.closed then
    redis.call('HDEL', counter.key, 'closed', 'other') -- Another process's limit may rest on the old terms.
    counter.closed = false
  end
  if found.ledger ~= '' then
    keep_for(counter, found.keep + counter.rule.keep)
    redis.call('HSET', counter.key, 'credits', found.ledger,
      'credit', string.format('%d %d', found.trusted, found.credit))
  elseif counter.credit then
    redis.call('HDEL', counter.key, 'credits', 'credit')
  end
end
