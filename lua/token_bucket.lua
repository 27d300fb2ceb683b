-- A token bucket holds its limit, and refills evenly in one window. Its bound is the whole
-- tokens that are missing. Without the field epoch, which is new each time that a charge
-- finds the bucket full, none are.
--
-- The field refill is: AT PART RATE LOWS. The bound has had its refill up to the time AT,
-- and PART / window of the next token had come by then. RATE is the limit at the last
-- charge. It refills the bucket unless the limit is now higher, so a lowered limit leaves
-- no debt that lasts for many windows. A RATE of UNLIMITED fills it at once.
--
-- A refund must not give back what the refill already has, or later requests could take
-- it twice. So it gives no more than the lowest bound since its charge. LOWS lists, newest
-- first, the times at which the refill had lowered the bound, and to what.
--
-- include: counter, window

kind_builders.token_bucket = function()
  local bucket = { brief = brief_charge }
  local LONGEST = 100 * 365 * 86400000 -- A report can leave a debt that takes for ever.
  local LONGEST_LOWS = 512

  local function divide(number, divisor)
    local rest = math.fmod(number, divisor)
    return (number - rest) / divisor, rest
  end

  -- add_mixed adds two quotients with their remainders, and forms no sum above the divisor.
  local function add_mixed(quotient, rest, more, more_rest, divisor)
    if rest >= divisor - more_rest then
      return quotient + more + 1, rest - (divisor - more_rest)
    end
    return quotient + more, rest + more_rest
  end

  -- scale returns the quotient and remainder of (count * factor + extra) / divisor. Both are
  -- exact however large the product is, unless the quotient itself is above LARGEST.
  local function scale(count, factor, extra, divisor)
    if count * factor + extra <= LARGEST then
      return divide(count * factor + extra, divisor)
    end
    local quotient, rest = divide(extra, divisor)
    local term, term_rest = divide(factor, divisor)
    while count > 0 do -- Long multiplication, a bit at a time.
      if count % 2 == 1 then
        quotient, rest = add_mixed(quotient, rest, term, term_rest, divisor)
      end
      term, term_rest = add_mixed(term, term_rest, term, term_rest, divisor)
      count = math.floor(count / 2)
    end
    return quotient, rest
  end

  local function time_for(counter, tokens)
    if tokens <= 0 or counter.rate == UNLIMITED then
      return 0
    end
    local window = counter.rule.window
    local time, rest = scale(tokens - 1, window, window - counter.part, counter.rate)
    return time >= LONGEST and LONGEST or rest > 0 and time + 1 or time
  end

  local function set_bound(counter, bound)
    counter.bound = bound
    counter.settled = bound
    if bound == 0 then
      counter.part = 0
      counter.lows = ''
    end
    counter.resets = counter.now + time_for(counter, bound)
  end

  -- note_low adds the present bound to the lows, in place of those that are no lower.
  local function note_low(counter)
    local lows = counter.lows
    local low, older = string.match(lows, '^ %d+ (%d+)(.*)')
    while low and low + 0 >= counter.bound do
      lows = older
      low, older = string.match(lows, '^ %d+ (%d+)(.*)')
    end
    if #lows > LONGEST_LOWS then -- Each pair becomes one, which can only make a refund smaller.
      lows = string.gsub(lows, ' (%d+) (%d+) %d+ (%d+)', function(time, newer_low, older_low)
        return string.format(' %s %d', time, math.min(newer_low + 0, older_low + 0))
      end)
    end
    counter.lows = string.format(' %d %d%s', counter.now, counter.bound, lows)
  end

  local function save(counter)
    redis.call('HSET', counter.key, 'bound', digits(counter.bound), 'epoch', digits(counter.epoch),
      'refill', string.format('%d %d %d%s', counter.now, counter.part, counter.rate, counter.lows))
  end

  function bucket.fetch(key, marker)
    return redis.pcall('HMGET', key, 'clock', 'bound', 'basis', marker, 'epoch', 'refill')
  end

  function bucket.decode(counter, fields)
    local at, part, rate, lows = string.match(fields[6] or '', '^(%d+) (%d+) ([1-9]%d*)([ %d]*)$')
    local window, limit, bound = counter.rule.window, counter.max or 0, counter.bound
    counter.epoch = whole(fields[5])
    counter.saved_rate = counter.epoch and whole(rate)
    counter.rate = math.max(counter.saved_rate or 0, limit)
    if counter.saved_rate and limit ~= UNLIMITED then
      if counter.rule.shadow then -- It runs up no debt for requests that it would have refused.
        bound = math.min(bound, counter.rate)
      end
      local tokens
      tokens, counter.part = scale(math.max(0, counter.now - at), counter.rate, math.min(part + 0, window - 1), window)
      bound = math.max(0, bound - tokens)
    else
      bound = 0
    end
    counter.lows = lows
    counter.refilled = bound < counter.bound
    set_bound(counter, bound)
  end

  function bucket.charge(counter, amount, nonce)
    local was_full, refill_rate = counter.bound == 0, counter.rate
    if was_full then
      counter.epoch = nonce
    elseif counter.refilled then
      note_low(counter)
    end
    add_to_bound(counter, amount)
    -- With no limit to go by, what is missing comes back in one window.
    counter.rate = counter.max ~= 0 and (counter.max or counter.saved_rate) or math.max(counter.bound, 1)
    set_bound(counter, counter.bound)
    local full_in = counter.resets - counter.now
    if counter.ttl < full_in then
      keep_for(counter, full_in + math.max(full_in, 2 * counter.rule.lease))
    end
    if was_full or counter.refilled or counter.rate ~= counter.saved_rate or counter.rate ~= refill_rate then
      save(counter)
    end
  end

  function bucket.refund(counter, amount, epoch, at)
    if counter.bound == 0 then
      return
    elseif counter.refilled then
      note_low(counter)
    end
    amount = epoch == counter.epoch and math.min(amount, counter.bound) or 0
    for time, low in string.gmatch(counter.lows, ' (%d+) (%d+)') do
      amount = time + 0 > at and math.min(amount, low + 0) or amount
    end
    counter.lows = string.gsub(counter.lows, ' (%d+) (%d+)', function(time, low)
      return string.format(' %s %d', time, time + 0 > at and low - amount or low + 0)
    end)
    set_bound(counter, counter.bound - amount)
    save(counter)
  end

  function bucket.retry_in(counter, amount)
    local most_missing = counter.max - math.max(amount, 1)
    return most_missing >= 0 and time_for(counter, counter.bound - most_missing) or 0
  end

  return bucket
end
