-- A cap limits what exists. Its bound is never less than the rows in the database
-- plus the creates in flight, so only a recount or a rollback may lower it.
--
-- include: counter, cap_usage

kind_builders.cap = function()
  -- A replay after the commit only holds a slot for one lease, so a cap saves
  -- itself the replay record.
  local cap = { unrecorded = true }

  function cap.fetch(key, marker, rule)
    if rule.observed then
      return redis.pcall('HMGET', key, 'clock', 'bound', 'basis', marker, 'settled', 'freed', 'doubled')
    end
    return redis.pcall('HMGET', key, 'clock', 'bound', 'basis', marker)
  end

  function cap.decode(counter, fields)
    counter.settled = false -- Admission does without it. load_ledger reads and checks it.
    counter.fields = fields
  end

  function cap.hold(counter, amount)
    if counter.ttl <= counter.rule.lease then
      keep_for(counter, counter.rule.keep)
    end
    add_to_bound(counter, amount)
  end

  -- Unlimited creates hold nothing, but a limit may return, so the bound still
  -- covers them. As overlap they are recounted before they cause a refusal.
  function cap.grant_unlimited(counter, amount)
    if exists(counter) and exists(load_ledger(counter)) then
      local added = math.max(0, math.min(amount, LARGEST - counter.bound))
      counter.bound = counter.bound + added
      counter.settled = counter.settled + added
      redis.call('HSET', counter.key, 'bound', digits(counter.bound),
        'settled', digits(counter.settled), 'overlap', digits(counter.overlap + added))
    end
  end

  function cap.brief(counter, reply, size)
    if not counter.rule.observed then
      return size
    end
    return brief_cap(reply, size, counter.max, counter.bound, counter.fields)
  end

  -- Their creates may have landed, so they stay in the bound until a recount.
  function cap.drop(counter, amount)
    redis.call('HSET', counter.key,
      'settled', digits(counter.settled + amount), 'freed', digits(counter.freed + math.max(0, amount)))
  end

  function cap.recount(counter, lock, found)
    local count = found.count
    if not count then
      redis.call('HDEL', counter.key, 'count')
      return 0
    end
    -- Whatever was in flight at any moment since Begin may or may not be in the
    -- count, so all of it is added on top.
    local overlap = math.max(0, counter.bound - lock.settled)
    local bound = math.min(overlap + count, LARGEST)
    local reserved = counter.bound - counter.settled
    local freed = math.max(0, counter.freed - lock.freed)

    -- The previous count tells how much of the overlap really was counted twice.
    -- What neither that nor a recent delete explains is drift.
    local doubled, drift = 0, 0
    if counter.count then
      local surplus = count - (lock.settled - lock.freed - counter.doubled)
      doubled = math.max(0, math.min(surplus, overlap))
      drift = surplus < 0 and math.min(0, surplus + freed) or surplus - doubled
    end
    counter.bound = bound
    counter.settled = bound - reserved
    redis.call('HSET', counter.key, 'bound', digits(bound), 'settled', digits(counter.settled),
      'freed', digits(freed), 'overlap', digits(overlap), 'doubled', digits(doubled), 'count', digits(count))
    return drift
  end

  function cap.block_life(counter)
    return counter.rule.lease
  end

  return cap
end
