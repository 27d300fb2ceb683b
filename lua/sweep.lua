-- Drops expired reservations, one page of a counter at a time so that Redis is
-- never held for long. The kind says what becomes of their amounts.
--
-- KEYS[1]  the counter
-- ARGV     the rule as JSON; the cursor; the earliest deadline on earlier pages
-- Reply    the next cursor, 0 after the last page; the earliest deadline so far
--
-- include: kinds, reservation, progress

local PAGE = 256

local rule = prepare(cjson.decode(ARGV[1]))
local counter = load_ledger(load(KEYS[1], rule))
if not exists(counter) then
  return { 0, 0 }
end
local page = redis.call('HSCAN', counter.key, ARGV[2], 'MATCH', '[ru]:*', 'COUNT', PAGE)
local cursor = tonumber(page[1])
local fields = page[2]

-- No reservation made from now on expires before a whole lease has passed.
local earliest = math.min(tonumber(ARGV[3]), counter.now + rule.lease)
local live = 0
local dropped = 0
for index = 1, #fields, 2 do
  local amount, deadline, seats = parse_reservations(fields[index + 1])
  local total = amount and amount * #seats or 0
  if string.sub(fields[index], 1, 1) == 'u' then
    prune_progress(counter, fields[index], fields[index + 1])
  elseif amount and deadline > counter.now then
    live = live + total
    earliest = math.min(earliest, deadline)
  else
    dropped = dropped + total * redis.call('HDEL', counter.key, fields[index])
    if rule.kind.forgives then
      charge_progress(counter, fields[index])
    end
  end
end

-- With every reservation in view, a sum that garbled fields have spoiled mends.
if ARGV[2] == '0' and cursor == 0 then
  dropped = (rule.kind.reserved and rule.kind.reserved(counter) or counter.bound - counter.settled) - live
end
if dropped ~= 0 and rule.kind.drop then
  rule.kind.drop(counter, dropped)
end
if cursor == 0 then
  redis.call('HSET', counter.key, 'due', digits(earliest))
end
return { cursor, earliest }
