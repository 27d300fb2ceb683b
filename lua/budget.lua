-- A budget limits what is spent in a calendar period, by the server's own time.
-- Its bound is what is settled plus the estimates that are reserved.
--
-- A recount works out the period, and the end of the next one so that a boundary
-- stops nobody. Usage that comes while no period is known waits for a recount: the
-- period then ends at 0, and starts at the time of that usage.
--
-- A count raises what is settled, and the part that it adds is missed. That may be
-- the row of a call that has yet to report. So the field found goes up with each
-- such rise, and a call that ends under another found than it began with adds to
-- overlap. The next count may take the overlap off again, and nothing else.
--
-- Usage that is recorded afterwards adds to overlap too, up to what counts have found
-- since it happened. lua/rises.lua keeps those times.
--
-- The field refunded has what refunds still owe, which counts may take off what is missed
-- as the rows leave the table, and the last refund's time. Then come two amounts for the
-- next count alone. One was given back at once, and is owed again if that count finds its
-- row. The other is from before a Reset, and may or may not have been found since. Last is
-- the number of recounts that are due. A refund lets a count that is under way end, so that
-- many refunds starve none, and asks for one more.
--
-- The field peak is the most that was used under one limit in the period, so that
-- each warning mark is crossed once.
--
-- include: counter, credits, rises

kind_builders.budget = function()
  local budget = { forgives = true }

  -- Reservations carry over, since work is charged to the period in which it ends.
  local function forget_usage(counter)
    counter.bound = counter.bound - counter.settled
    counter.settled = 0
    counter.missed = 0
    counter.overlap = 0
    counter.owed = 0
    counter.given = 0
    counter.doubted = 0
    counter.recounts_due = 0
    counter.peak = 0
    counter.unsaved = true
  end

  local function set_period(counter, start, ends, next_ends)
    if start ~= counter.start or counter.ends == 0 then
      counter.first_ends = ends
    end
    counter.start = start
    counter.ends = ends
    counter.next_ends = next_ends
    counter.epoch = start
    counter.resets = ends > 0 and counter.now + ends - wall_time()
  end

  local function save(counter)
    local rule = counter.rule
    local left = counter.resets and counter.resets - counter.now or rule.window
    left = rule.lifetime and math.min(left, rule.window) or left
    if counter.ttl <= left + rule.lease then
      keep_for(counter, left + rule.keep)
    end
    redis.call('HSET', counter.key, 'bound', digits(counter.bound), 'settled', digits(counter.settled),
      'period', string.format('%d %d %d', counter.start, counter.ends, counter.next_ends),
      'first', string.format('%d %d', counter.start, counter.first_ends),
      'peak', string.format('%d %d', counter.peak_max, counter.new_peak or counter.peak),
      'missed', digits(counter.missed), 'overlap', digits(counter.overlap), 'found', digits(counter.found))
    if counter.log then
      redis.call('HSET', counter.key, 'log', counter.log)
    end
    if counter.refunded_at > 0 then
      redis.call('HSET', counter.key, 'refunded', string.format('%d %d %d %d %d',
        counter.owed, counter.refunded_at, counter.given, counter.doubted, counter.recounts_due))
    end
    counter.unsaved = false
  end

  -- raise_peak leaves counter.peak as it was before this step, for the reply.
  local function raise_peak(counter, max)
    if max ~= counter.peak_max then
      counter.peak = 0
      counter.peak_max = max
    end
    counter.new_peak = math.max(counter.peak, likely_usage(counter))
  end

  local function add_usage(counter, amount)
    local before = counter.bound
    add_to_bound(counter, amount)
    counter.settled = counter.settled + counter.bound - before
  end

  -- What is counted twice was both reported and missed.
  local function set_overlap(counter, overlap)
    counter.overlap = math.max(0, math.min(overlap, counter.missed, counter.settled - counter.missed))
  end

  function budget.fetch(key, marker)
    return redis.pcall('HMGET', key, 'clock', 'bound', 'basis', marker,
      'settled', 'period', 'missed', 'peak', 'overlap', 'found', 'first', 'reset', 'refunded', 'credit', 'log')
  end

  function budget.decode(counter, fields)
    local start, ends, next_ends = string.match(fields[6] or '', '^(%d+) (%d+) (%d+)$')
    local peak_max, peak = string.match(fields[8] or '', '^(%-?%d+) (%d+)$')
    local first_start, first_ends = string.match(fields[11] or '', '^(%d+) (%d+)$')
    local owed, refunded_at, given, doubted, due = string.match(fields[13] or '', '^(%d+) (%d+) (%d+) (%d+) (%d+)$')
    counter.reset = whole(fields[12])
    counter.owed = whole(owed) or 0
    counter.given = whole(given) or 0
    counter.doubted = whole(doubted) or 0
    counter.recounts_due = whole(due) or 0
    counter.refunded_at = whole(refunded_at) or 0
    counter.settled = math.min(whole(fields[5]) or 0, counter.bound)
    counter.missed = math.min(whole(fields[7]) or 0, counter.settled)
    set_overlap(counter, whole(fields[9]) or 0)
    counter.found = start and whole(fields[10]) or 0
    counter.peak_max = tonumber(peak_max) or 0
    counter.peak = tonumber(peak) or 0
    counter.new_peak = false
    counter.unsaved = false
    counter.start = false
    set_period(counter, tonumber(start) or 0, tonumber(ends) or 0, tonumber(next_ends) or 0)
    if start and first_start == start and first_ends ~= '0' then
      counter.first_ends = tonumber(first_ends)
    end
    if not start then
      forget_usage(counter)
    end
    if counter.rule.credits then
      decode_credits(counter, fields[14], fields[15])
    end
    if counter.ends > 0 and counter.ends <= wall_time() then
      forget_usage(counter)
      if wall_time() < counter.next_ends then
        set_period(counter, counter.ends, counter.next_ends, 0)
      else
        set_period(counter, 0, 0, 0)
      end
    end
    local read_in_last_period = counter.next_ends == 0
    if counter.ends == 0 then
      counter.age = false
    elseif counter.age and (read_in_last_period or counter.recounts_due > 0 or has_logged_refund(counter)) then
      counter.age = math.max(counter.age, counter.rule.refresh)
    end
  end

  function budget.hold(counter, amount)
    if counter.unsaved or counter.ttl <= counter.rule.lease then
      save(counter)
    end
    add_to_bound(counter, amount)
  end

  -- Only the ledger can tell which credit a refund restores, or what an earlier period's
  -- usage takes. So the room stays reserved until a recount has entered the change.
  local function hold_back(counter, amount)
    add_to_bound(counter, amount)
    counter.freed = counter.freed + amount
    redis.call('HSET', counter.key, 'freed', digits(counter.freed))
  end

  -- backdate prepares for a change at the time ended, if there is one. If that period is
  -- over, the change matters only to credits: backdate then logs it, and returns true.
  local function backdate(counter, amount, ended)
    if ended and counter.credit and ended < counter.credit_since then
      start_log(counter) -- Other terms held then.
    end
    local over = ended and counter.ends > 0 and ended < counter.start
    if over and counter.log then
      log_change(counter, amount, ended)
      hold_back(load_ledger(counter), math.max(0, math.min(amount, counter.credit)))
    end
    return over
  end

  -- found is the counter's when the call began, if a count may have come since.
  function budget.charge(counter, amount, _, ended, found)
    if backdate(counter, amount, ended) then
      amount = 0
      counter.did = false
    end
    local before = likely_usage(counter)
    add_usage(counter, amount)
    if found then
      local since = counter.found - found
      set_overlap(counter, counter.overlap + (since < 0 and amount or math.min(amount, since)))
    end
    log_change(counter, likely_usage(counter) - before, ended)
    if counter.ends == 0 then
      ended = ended or wall_time()
      set_period(counter, math.max(counter.start, ended), 0, 0)
    elseif counter.age then -- Otherwise the limit is not known, and the recount raises the peak.
      raise_peak(counter, counter.max)
    end
    save(counter)
  end

  function budget.charge_past(counter, amount, age)
    local happened = wall_time() - (age or 0)
    local over = counter.ends > 0 and happened < counter.start
    if over and not counter.credit then
      return false
    end
    budget.charge(counter, amount, nil, happened, counter.missed > 0 and found_at(counter, age and happened))
    return not over
  end

  function budget.refund(counter, amount, epoch, _, ended)
    local running = not backdate(counter, -amount, ended) and epoch == counter.epoch
    local refunded = running and math.min(amount, counter.settled - counter.missed) or 0
    local before = likely_usage(counter)
    add_usage(counter, -refunded)
    set_overlap(counter, counter.overlap)
    log_change(counter, likely_usage(counter) - before, ended)
    -- Nobody was told of a mark that this charge crossed.
    counter.peak = math.max(counter.peak - refunded, math.min(counter.peak, counter.settled))
    save(counter)
  end

  -- A charge that came while no period was known has its own time as its epoch.
  function budget.take_back(counter, amount, epoch, reset)
    local charged = reset == (counter.reset or 0) -- After a Reset, only a count can have found it again.
    local counting = redis.call('HGET', counter.key, 'recount') -- It may have read the row.
    if not charged and counting and counter.ends == 0 then
      set_period(counter, wall_time(), 0, 0)
    end
    local in_period = counter.ends == 0 and counter.start >= epoch or counter.start <= epoch and epoch < counter.ends
    if not in_period or not charged and not counting and counter.missed == 0 then
      return
    end
    counter.refunded_at = wall_time()
    start_log(counter)
    if charged then
      local before = likely_usage(counter)
      budget.refund(counter, amount, counter.epoch)
      local given = before - likely_usage(counter)
      counter.given = math.min(counter.given + given, LARGEST)
      counter.owed = math.min(counter.owed + amount - given, LARGEST)
      if counter.credit then
        hold_back(load_ledger(counter), given)
      end
    else
      counter.doubted = math.min(counter.doubted + amount, LARGEST)
    end
    if counting then
      counter.recounts_due = 2
    elseif counter.missed > 0 then -- A count may have found its row.
      counter.recounts_due = 1
    end
    save(counter)
  end

  -- restore raises the usage to what was seen elsewhere in a period that is still running.
  function budget.restore(counter, used, start, ends)
    local lost = 0
    if ends <= wall_time() then
      return
    elseif counter.ends == 0 then -- It has had no recount, so what it holds came on top.
      if counter.start < start then
        forget_usage(counter)
      end
      set_period(counter, start, ends, 0)
      lost = used
    elseif counter.start < ends then
      lost = math.max(0, used - counter.settled)
    end
    add_usage(counter, lost)
    log_change(counter, lost)
    counter.peak = math.max(counter.peak, used)
    counter.peak_max = counter.max or counter.peak_max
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
    local moved = counter.ends > 0 and counter.start ~= found.start and counter.start ~= found.from
    if moved or found.ends <= wall_time() then
      return false -- The period that was counted is over.
    end
    local first = counter.ends == 0
    if counter.start < found.start then
      forget_usage(counter)
    end
    set_period(counter, found.start, found.ends, found.next_ends)

    local dropped = math.min(lock.freed, counter.freed)
    counter.bound = math.max(counter.settled, counter.bound - dropped)
    counter.freed = counter.freed - dropped
    local met_refund = counter.recounts_due > 1
    counter.recounts_due = met_refund and (found.count or 0) > 0 and 1 or 0 -- It may have read the refund's row.
    local drift, returned = 0, 0
    if found.count then
      -- A usage table may be written late, so a count takes off only the overlap that
      -- had ended before it. What was charged while it ran goes on top.
      local before = math.min(lock.settled, counter.settled)
      local during = counter.settled - before
      local forgiven = math.min(lock.overlap, counter.overlap, before)
      local surplus = math.min(counter.missed, before - found.count) - forgiven
      returned = math.max(0, math.min(counter.owed + counter.doubted, surplus))
      local rise = math.max(0, found.count - (before - forgiven))
      local still_doubted = math.min(counter.doubted, counter.owed + counter.doubted - returned)
      counter.doubted = counter.recounts_due > 0 and still_doubted or 0
      counter.owed = math.min(math.max(0, counter.owed - returned) + math.min(rise, counter.given), LARGEST)
      counter.given = 0
      if met_refund then -- That hides as much of what was charged meanwhile.
        during = math.max(during, counter.overlap - forgiven)
      end
      add_usage(counter, rise - forgiven - returned)
      counter.missed = math.min(counter.missed + rise - forgiven - returned, counter.settled)
      set_overlap(counter, math.min(during, counter.overlap - forgiven + rise))
      if rise > 0 then
        -- It starts at random, so that it says nothing to a call from before a loss.
        counter.found = counter.found > 0 and counter.found or found.nonce * 2 ^ 20
        note_rise(counter)
        counter.found = (counter.found + rise) % 2 ^ 52
      end
      drift = first and 0 or math.max(0, rise - forgiven)
    end
    if found.trusted then
      store_credits(counter, found, returned)
    end
    hold_back(counter, counter.log and returned or 0)
    raise_peak(counter, found.max)
    save(counter)
    return drift
  end

  return budget
end
