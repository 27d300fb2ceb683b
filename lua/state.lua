-- Puts a counter's whole state in a reply.
--
-- include: kinds, blocks

-- is_brief reports whether the reply to a grant can do without the state. Once a
-- recount is nearly due it can't, since the process must start one.
local function is_brief(counter)
  local rule = counter.rule
  return rule.kind.brief and (rule.static or counter.age and counter.age < rule.ahead)
end

-- append_state adds the numbers that internal/redisstore/reply.go reads, and
-- returns the reply's new size. amount is what the caller wants of the counter.
local function append_state(reply, size, counter, amount)
  load_ledger(counter)
  local kind = counter.rule.kind
  local resets_in = counter.resets and counter.resets - counter.now or 0
  local limited = counter.max and counter.max ~= UNLIMITED
  local in_blocks, blocked_for = blocked(counter)
  reply[size + 1] = last_recount(counter)
  reply[size + 2] = counter.age or 0
  reply[size + 3] = counter.serial
  reply[size + 4] = counter.now
  reply[size + 5] = counter.due
  reply[size + 6] = counter.max or 0
  reply[size + 7] = counter.bound
  reply[size + 8] = counter.settled
  reply[size + 9] = counter.freed
  reply[size + 10] = counter.overlap
  reply[size + 11] = counter.doubled
  reply[size + 12] = counter.count or -1
  reply[size + 13] = resets_in
  reply[size + 14] = kind.retry_in and limited and kind.retry_in(counter, amount) or resets_in
  reply[size + 15] = in_blocks
  reply[size + 16] = blocked_for
  reply[size + 17] = counter.start or 0
  reply[size + 18] = counter.ends or 0
  reply[size + 19] = counter.peak or 0
  reply[size + 20] = counter.epoch or 0
  reply[size + 21] = counter.at or 0
  reply[size + 22] = counter.lingering
  reply[size + 23] = counter.lingering > 0 and counter.linger_ends - counter.now or 0
  reply[size + 24] = counter.outdated and 1 or 0
  reply[size + 25] = counter.found or 0
  reply[size + 26] = kind.restore and server_number() or 0
  reply[size + 27] = counter.age and counter.credit or 0
  reply[size + 28] = counter.log and 1 or 0
  return size + 28
end
