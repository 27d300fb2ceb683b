-- The blocks that processes have prefetched from a counter, and may still draw on.
--
-- The field blocks lists them: for each its id, amount, end, and the epoch that it
-- was charged to. A block is listed until it is given back, so that happens once.
-- The field paused is a time before which no new block is given.
--
-- include: counter

-- blocked returns the amount of the blocks that are still expected back, and the
-- time until the last is overdue. It follows load_ledger.
local function blocked(counter)
  local total, longest = 0, 0
  for amount, ends in string.gmatch(counter.blocks, ' (%d+) (%d+) %d+;') do
    local left = ends + counter.rule.timeout - counter.now
    if left > 0 then
      total = total + amount
      longest = math.max(longest, left)
    end
  end
  return total, longest
end

-- remove_block returns the list without one block, and if that was there, its amount,
-- end and epoch. An id has no character that is special in a pattern.
local function remove_block(list, id)
  local from, to, amount, ends, epoch = string.find(list, id .. ' (%d+) (%d+) (%d+);')
  if not from then
    return list
  end
  return string.sub(list, 1, from - 1) .. string.sub(list, to + 1), tonumber(amount), tonumber(ends), tonumber(epoch)
end

-- pause_blocks lets a request that lacks room only because of blocks outwait them.
-- Otherwise each block would be replaced before it came back.
local function pause_blocks(counter, amount)
  local room = counter.max and counter.max ~= UNLIMITED and counter.max - counter.bound
  if counter.blocks == '' or not room or math.max(amount, 1) <= room then
    return
  end
  local total, longest = blocked(counter)
  if total > 0 and amount <= room + total + counter.freed + counter.overlap then
    redis.pcall('HSET', counter.key, 'paused', digits(counter.now + longest)) -- A full server refuses it.
  end
end
