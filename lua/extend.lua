-- Renews a reservation's lease, and folds a later reservation into it. One that
-- was dropped stays dropped: its slot may have gone to someone else.
--
-- KEYS[1]  the counter
-- ARGV     the rule as JSON; the id and seat; a budget's report so far or -1, and its
--          found when the work began; the id and seat of the later one, if any
-- Reply    1 if the reservation is held, else 0
--
-- include: kinds, reservation, progress

local rule = prepare(cjson.decode(ARGV[1]))
local id, seat, later_id, later_seat = ARGV[2], ARGV[3], ARGV[6], ARGV[7]
local report, found = tonumber(ARGV[4]), tonumber(ARGV[5])

local counter = load(KEYS[1], rule)
local amount = exists(counter) and remove(counter.key, id, seat)
if not amount then
  return { 0 }
end
amount = amount + (later_id and remove(counter.key, later_id, later_seat) or 0)
if report > amount then -- It will cost at least that, so others must not have it.
  local bound = counter.bound
  counter.rule.kind.hold(counter, report - amount)
  amount = amount + counter.bound - bound
  redis.call('HSET', counter.key, 'bound', digits(counter.bound))
end
if report >= 0 then
  store_progress(counter, own_field(id, seat), report, found)
end

-- It leaves its group, so that it keeps no abandoned neighbour alive.
redis.call('HSET', counter.key, own_field(id, seat), format_reservations(amount, counter.now + rule.lease, seat))
if counter.ttl <= rule.lease then
  keep_for(counter, rule.keep)
end
return { 1 }
