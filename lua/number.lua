-- Exact numbers, for all of the limiters' scripts.

local LARGEST = 9007199254740991 -- the last integer that a Lua number holds exactly

-- whole returns text as a whole number, or nil if it is anything else.
local function whole(text)
  local number = tonumber(text)
  if number and number >= 0 and number <= LARGEST and number % 1 == 0 then
    return number
  end
  return nil
end

-- digits is for every number that goes to a command. Left to itself, Redis 7.2.4
-- writes 200000000 as 2e+8, which HINCRBY and PEXPIRE refuse.
local function digits(number)
  return number == 1 and '1' or string.format('%d', number)
end
