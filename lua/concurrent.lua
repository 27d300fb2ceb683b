-- A concurrent limit caps what is running. Its bound is the sum of its
-- reservations, and the end of one frees its slots at once.
--
-- include: counter

kind_builders.concurrent = function()
  local concurrent = {}

  function concurrent.fetch(key, marker)
    return redis.pcall('HMGET', key, 'clock', 'bound', 'basis', marker)
  end

  function concurrent.decode(counter)
    counter.settled = 0
  end

  function concurrent.hold(counter, amount)
    if counter.ttl <= counter.rule.lease then
      keep_for(counter, counter.rule.keep)
    end
    if counter.bound == 0 then -- This spares the first refusal a sweep.
      redis.call('HSET', counter.key, 'due', digits(counter.now + counter.rule.lease))
    end
    add_to_bound(counter, amount)
  end

  function concurrent.brief(counter, reply, size)
    reply[size + 1] = counter.max
    reply[size + 2] = 0
    reply[size + 3] = counter.bound
    return size + 3
  end

  function concurrent.drop(counter, amount)
    redis.call('HSET', counter.key, 'bound', digits(math.max(0, counter.bound - amount)))
  end

  return concurrent
end
