-- A window limits what is admitted in a fixed time from first use. Its bound is
-- that amount, and reads as 0 once the field resets has passed.
--
-- The counter's clock starts again if the key is lost, so a time alone does not
-- tell one window from another. The field epoch, a random number, does.
--
-- include: counter

-- brief_charge is the usage that a grant on a fixed or sliding window reports.
local function brief_charge(counter, reply, size)
  reply[size + 1] = counter.max
  reply[size + 2] = counter.bound
  reply[size + 3] = counter.resets and counter.resets - counter.now or 0
  reply[size + 4] = counter.epoch or 0
  reply[size + 5] = counter.at
  return size + 5
end

kind_builders.window = function()
  local window = { brief = brief_charge }

  function window.fetch(key, marker)
    return redis.pcall('HMGET', key, 'clock', 'bound', 'basis', marker, 'resets', 'epoch')
  end

  function window.decode(counter, fields)
    local resets = tonumber(fields[5])
    if resets and resets > counter.now and resets <= counter.now + counter.rule.window then
      counter.resets = resets
    else
      counter.resets = false
      counter.bound = 0
    end
    counter.epoch = tonumber(fields[6])
    counter.settled = counter.bound
  end

  function window.charge(counter, amount, nonce)
    if not counter.resets then
      keep_for(counter, math.max(counter.rule.window, 2 * counter.rule.lease))
      counter.resets = counter.now + counter.rule.window
      counter.epoch = false
    end
    if not counter.epoch then -- It is new, or was stored without one.
      counter.epoch = nonce
      redis.call('HSET', counter.key,
        'resets', digits(counter.resets), 'epoch', digits(nonce), 'bound', digits(counter.bound))
    end
    add_to_bound(counter, amount)
    counter.settled = counter.bound
  end

  -- If no window is open, the usage opens one at its own time.
  function window.charge_past(counter, amount, age, nonce)
    local resets = counter.now - (age or 0) + counter.rule.window
    if resets <= counter.now or counter.resets and counter.resets > resets + 2 then -- Two clocks have rounded.
      return false
    elseif not counter.resets then
      keep_for(counter, math.max(counter.rule.window, 2 * counter.rule.lease))
      counter.resets = resets
      counter.epoch = false
    end
    window.charge(counter, amount, nonce)
    return true
  end

  function window.refund(counter, amount, epoch, at)
    if counter.resets and epoch == counter.epoch and at >= counter.resets - counter.rule.window then
      counter.bound = math.max(0, counter.bound - amount)
      counter.settled = counter.bound
      if counter.bound == 0 then -- It has had no use after all.
        redis.call('HDEL', counter.key, 'resets')
        counter.resets = false
      end
    end
  end

  function window.block_life(counter)
    return counter.resets and counter.resets - counter.now or counter.rule.window
  end

  return window
end
