-- Tells a step that is delivered again from a new one.
--
-- A sender numbers its commands, and sends the next only after the reply to the
-- last. So a counter needs one record for each sender, of the last command that
-- changed it: the command's number, the time, the epoch that was charged, and the
-- outcome of each step. A record is kept for at least a lease.
--
-- The record is the counter's marker: load it with the sender's field.
--
-- include: counter

-- recall returns nil for a step that has not run. For one that has, it returns
-- the outcome, the time and the epoch. Nobody waits for the reply to an older
-- command, so its steps have the outcome 0.
local function recall(counter, command, step)
  local record = counter.marker
  local last = record and tonumber(string.match(record, '^%d+'))
  counter.last_command = last
  if not last or last < command then
    return nil
  elseif last > command then
    return 0, 0, 0
  end
  local at, epoch, outcome = string.match(record, '^%d+ (%d+) (%d+) .-,' .. digits(step) .. '=(%d+)')
  return tonumber(outcome), tonumber(at), tonumber(epoch)
end

-- prune drops the records of senders that have gone. It runs when a new sender
-- comes, so records can't pile up.
local function prune(counter)
  local fields = redis.call('HSCAN', counter.key, '0', 'MATCH', 's:*', 'COUNT', '256')[2]
  for index = 1, #fields, 2 do
    local at = tonumber(string.match(fields[index + 1], '^%d+ (%d+)')) or 0
    if at + 2 * counter.rule.lease < counter.now then
      redis.call('HDEL', counter.key, fields[index])
    end
  end
end

-- remember returns the sender's record with one more step, for the caller to
-- write. It follows recall.
local function remember(counter, command, step, outcome)
  local lease = counter.rule.lease
  if counter.ttl <= lease then
    keep_for(counter, 2 * lease)
  end
  if counter.marker and counter.last_command == command then
    return string.format('%s,%d=%d', counter.marker, step, outcome)
  end
  if not counter.marker and counter.now > 2 * lease then
    prune(counter)
  end
  return string.format('%d %d %d ,%d=%d', command, counter.now, counter.epoch or 0, step, outcome)
end

-- amend returns the sender's record with another outcome for a step that recall has found.
local function amend(counter, step, outcome)
  return (string.gsub(counter.marker, string.format(',%d=%%d+', step), string.format(',%d=%d', step, outcome)))
end
