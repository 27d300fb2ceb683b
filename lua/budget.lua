-- A budget limits what is spent in a calendar period, by the server's own time.
-- Its bound is what is settled plus the estimates that are reserved.
--
-- A recount works out the period, and the end of the next one so that a boundary
-- stops nobody. Usage that comes while no period is known waits for a recount: the
-- period then ends at 0, and starts at the time of that usage.
--
-- The field missed is the part of settled that only SpentFunc knows of. It is
-- absent until the first count. The field peak is the most that was settled under
-- one limit in the period, so that each warning mark is crossed once.
--
-- include: counter

kind_builders.budget = function()
  local budget = {}

  local function wall_time()
    return math.floor(server_microseconds() / 1000)
  end

  -- Reservations carry over, since work is charged to the period in which it ends.
  local function forget_usage(counter)
    counter.bound = counter.bound - counter.settled
    counter.settled = 0
    counter.missed = counter.missed and 0
    counter.peak = 0
    counter.unsaved = true
  end

  local function set_period(counter, start, ends, next_ends)
    counter.start = start
    counter.ends = ends
    counter.next_ends = next_ends
    counter.epoch = start
    counter.resets = ends > 0 and counter.now + ends - wall_time()
  end

  local function save(counter)
    local rule = counter.rule
    local left = counter.resets and counter.resets - counter.now or rule.window
    if counter.ttl <= left + rule.lease then
      keep_for(counter, left + rule.keep)
    end
    redis.call('HSET', counter.key, 'bound', digits(counter.bound), 'settled', digits(counter.settled),
      'period', string.format('%d %d %d', counter.start, counter.ends, counter.next_ends),
      'peak', string.format('%d %d', counter.peak_max, counter.new_peak or counter.peak))
    if counter.missed then
      redis.call('HSET', counter.key, 'missed', digits(counter.missed))
    else
      redis.call('HDEL', counter.key, 'missed')
    end
    counter.unsaved = false
  end

  -- raise_peak leaves counter.peak as it was before this step, for the reply.
  local function raise_peak(counter, max)
    if max ~= counter.peak_max then
      counter.peak = 0
      counter.peak_max = max
    end
    counter.new_peak = math.max(counter.peak, counter.settled)
  end

  function budget.fetch(key, marker)
    return redis.pcall('HMGET', key, 'clock', 'bound', 'basis', marker, 'settled', 'period', 'missed', 'peak')
  end

  function budget.decode(counter, fields)
    local start, ends, next_ends = string.match(fields[6] or '', '^(%d+) (%d+) (%d+)$')
    local peak_max, peak = string.match(fields[8] or '', '^(%-?%d+) (%d+)$')
    counter.settled = math.min(whole(fields[5]) or 0, counter.bound)
    counter.missed = start and whole(fields[7])
    counter.peak_max = tonumber(peak_max) or 0
    counter.peak = tonumber(peak) or 0
    counter.new_peak = false
    counter.unsaved = false
    set_period(counter, tonumber(start) or 0, tonumber(ends) or 0, tonumber(next_ends) or 0)
    if not start or counter.ends > 0 and counter.ends <= wall_time() then
      forget_usage(counter)
      if wall_time() < counter.next_ends then
        set_period(counter, counter.ends, counter.next_ends, 0)
      else
        set_period(counter, 0, 0, 0)
      end
    end
    if counter.ends == 0 then
      counter.age = false
    end
  end

  function budget.hold(counter, amount)
    if counter.unsaved or counter.ttl <= counter.rule.lease then
      save(counter)
    end
    add_to_bound(counter, amount)
  end

  function budget.charge(counter, amount)
    local before = counter.bound
    add_to_bound(counter, amount)
    counter.settled = counter.settled + counter.bound - before
    if counter.ends == 0 then
      set_period(counter, wall_time(), 0, 0)
    elseif counter.age then -- Otherwise the limit is not known, and the recount raises the peak.
      raise_peak(counter, counter.max)
    end
    save(counter)
  end

  function budget.refund(counter, amount, epoch)
    local refunded = epoch == counter.epoch and math.min(amount, counter.settled - (counter.missed or 0)) or 0
    counter.bound = counter.bound - refunded
    counter.settled = counter.settled - refunded
    -- Nobody was told of a mark that this charge crossed.
    counter.peak = math.max(counter.peak - refunded, math.min(counter.peak, counter.settled))
    save(counter)
  end

  function budget.reserved(counter)
    return counter.bound - counter.settled - counter.freed
  end

  -- An estimate of 0 does not show in the bound.
  function budget.may_hold(counter)
    local page = redis.call('HSCAN', counter.key, '0', 'MATCH', 'r:*', 'COUNT', '256')
    return page[1] ~= '0' or #page[2] > 0
  end

  -- Their work may be in the usage table, so they stay reserved until a recount.
  function budget.drop(counter, amount)
    redis.call('HSET', counter.key, 'freed', digits(math.max(0, counter.freed + amount)))
  end

  function budget.recount(counter, lock, found)
    if found.ends <= wall_time() or counter.ends > 0 and counter.start ~= found.start then
      return false -- The period that was counted is over.
    end
    if counter.ends == 0 and counter.start < found.start then
      forget_usage(counter)
    end
    set_period(counter, found.start, found.ends, found.next_ends)

    local dropped = math.min(lock.freed, counter.freed)
    local reserved = math.max(0, counter.bound - counter.settled - dropped)
    local drift = 0
    if found.count and not counter.missed then
      -- The count may include what has been reported since the loss. That much of
      -- it is taken as missed, so that the next recount decides.
      counter.missed = math.min(counter.settled, found.count)
      counter.settled = counter.settled + found.count
    elseif found.count then
      -- A usage table is written late, or before the report, so it never lowers
      -- what was reported.
      local reported = math.max(0, counter.settled - counter.missed)
      local missed = math.max(0, found.count - reserved - reported)
      drift = missed - counter.missed
      counter.settled = reported + missed
      counter.missed = missed
    end
    counter.settled = math.min(counter.settled, LARGEST - reserved)
    counter.bound = counter.settled + reserved
    raise_peak(counter, found.max)
    save(counter)
    redis.call('HSET', counter.key, 'freed', digits(counter.freed - dropped))
    return drift
  end

  return budget
end
