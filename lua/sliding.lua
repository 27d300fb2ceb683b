-- A sliding limit caps what any span of one window admits. Charges go into buckets
-- of a thirtieth of the window. A bucket counts whole until a window after its
-- end, so no charge is forgotten early.
--
-- The bound is the sum of all buckets. The field buckets lists their ends and
-- amounts, and what it leaves out belongs to the bucket that ends at current. So
-- until that ends, or the oldest bucket leaves at resets, a charge only raises the bound.
--
-- include: counter, window

kind_builders.sliding = function()
  local sliding = { brief = brief_charge }

  local function width(rule)
    return math.max(1, math.floor(rule.window / 30))
  end

  local function bucket_end(rule, at)
    return at - at % width(rule) + width(rule)
  end

  -- add keeps the buckets in order of their ends.
  local function add(buckets, ends, amount)
    local index = #buckets
    while index > 0 and buckets[index].ends > ends do
      index = index - 1
    end
    if index > 0 and buckets[index].ends == ends then
      buckets[index].amount = math.min(buckets[index].amount + amount, LARGEST)
    else
      table.insert(buckets, index + 1, { ends = ends, amount = amount })
    end
  end

  -- tidy drops the buckets that are empty or have left the window, and sums the rest.
  local function tidy(counter, buckets)
    local live = {}
    counter.bound = 0
    for _, bucket in ipairs(buckets) do
      if bucket.amount > 0 and bucket.ends + counter.rule.window > counter.now then
        live[#live + 1] = bucket
        add_to_bound(counter, bucket.amount)
      end
    end
    counter.buckets = live
    counter.settled = counter.bound
    counter.resets = live[1] and live[1].ends + counter.rule.window or false
  end

  local function load_buckets(counter)
    if not counter.buckets then
      local buckets, rest = {}, counter.bound
      for ends, amount in string.gmatch(redis.call('HGET', counter.key, 'buckets') or '', '(%-?%d+) (%d+)') do
        add(buckets, tonumber(ends), tonumber(amount))
        rest = rest - tonumber(amount)
      end
      add(buckets, counter.current, math.max(0, rest))
      tidy(counter, buckets)
    end
    return counter.buckets
  end

  local function save_buckets(counter)
    tidy(counter, counter.buckets)
    local rule, words = counter.rule, {}
    for index, bucket in ipairs(counter.buckets) do
      words[index] = string.format('%d %d', bucket.ends, bucket.amount)
    end
    counter.current = bucket_end(rule, counter.now)
    if not counter.resets or counter.buckets[1].ends > counter.current then
      counter.current = 0 -- The next charge makes the oldest bucket, so it must come here to set resets.
    end
    keep_for(counter, math.max(rule.window + 2 * width(rule), 2 * rule.lease))
    redis.call('HSET', counter.key, 'buckets', table.concat(words, ' '), 'bound', digits(counter.bound),
      'current', digits(counter.current), 'resets', digits(counter.resets or 0), 'epoch', digits(counter.epoch))
  end

  function sliding.fetch(key, marker)
    return redis.pcall('HMGET', key, 'clock', 'bound', 'basis', marker, 'resets', 'epoch', 'current')
  end

  function sliding.decode(counter, fields)
    counter.resets = whole(fields[5])
    counter.epoch = whole(fields[6])
    counter.current = whole(fields[7])
    counter.settled = counter.bound
    counter.buckets = false
    if not (counter.resets and counter.epoch and counter.current) then
      tidy(counter, NONE)
    elseif counter.resets <= counter.now then
      load_buckets(counter)
    end
  end

  function sliding.charge(counter, amount, nonce, at)
    if not at and not counter.buckets and counter.now < counter.current then
      add_to_bound(counter, amount)
      counter.settled = counter.bound
      return
    end
    add(load_buckets(counter), bucket_end(counter.rule, at or counter.now), amount)
    counter.epoch = counter.epoch or nonce
    save_buckets(counter)
  end

  -- The bucket may end before the counter's clock began.
  function sliding.charge_past(counter, amount, age, nonce)
    counter.at = counter.now - (age or 0)
    if bucket_end(counter.rule, counter.at) + counter.rule.window <= counter.now then
      return false
    end
    sliding.charge(counter, amount, nonce, age and counter.at)
    return true
  end

  function sliding.refund(counter, amount, epoch, at)
    if not counter.epoch then
      return
    end
    for _, bucket in ipairs(load_buckets(counter)) do
      if epoch == counter.epoch and bucket.ends == bucket_end(counter.rule, at) then
        bucket.amount = math.max(0, bucket.amount - amount)
      end
    end
    save_buckets(counter)
  end

  function sliding.retry_in(counter, amount)
    local excess = counter.bound + math.max(amount, 1) - counter.max
    for _, bucket in ipairs(excess > 0 and load_buckets(counter) or NONE) do
      excess = excess - bucket.amount
      if excess <= 0 then
        return bucket.ends + counter.rule.window - counter.now
      end
    end
    return 0
  end

  -- A block ends with its bucket, so that each draw counts in the bucket of its own time.
  function sliding.block_life(counter)
    return bucket_end(counter.rule, counter.now) - counter.now
  end

  return sliding
end
