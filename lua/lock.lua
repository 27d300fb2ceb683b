-- The recount lock: the field that says that a recount is running, and what the
-- counter held when it began.
--
-- include: kinds

-- load_lock returns nil if there is none, or if it was taken on another server:
-- what that recount has read may be older than the writes that were lost.
local function load_lock(counter)
  local server, began, deadline, settled, freed, overlap =
    string.match(redis.call('HGET', counter.key, 'recount') or '', '^(%S+) (%d+) (%d+) (%d+) (%d+) ?(%d*)$')
  if server ~= server_identity() then
    return nil
  end
  return {
    began = tonumber(began), deadline = tonumber(deadline), settled = tonumber(settled), freed = tonumber(freed),
    overlap = tonumber(overlap) or 0,
  }
end

-- held_lock returns the lock only if the recount with that serial still has it.
local function held_lock(counter, serial)
  return exists(counter) and counter.serial == serial and load_lock(counter)
end

local function format_lock(lock)
  return string.format('%s %d %d %d %d', server_identity(), lock.began, lock.deadline, lock.settled, lock.freed)
    .. (lock.overlap > 0 and ' ' .. digits(lock.overlap) or '')
end

-- set_basis keeps the one that it replaces, if that is for another Limit.Max.
local function set_basis(counter, basis)
  local old = redis.call('HGET', counter.key, 'basis')
  if old and string.find(old, basis_prefix(counter.rule), 1, true) ~= 1 then
    redis.call('HSET', counter.key, 'other', old)
  end
  redis.call('HSET', counter.key, 'basis', basis)
end
