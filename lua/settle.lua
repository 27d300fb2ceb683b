-- Ends reservations that hold nothing but room. apply.lua does that too, but this is
-- the usual ending, and here it loads no counter.
--
-- KEYS     each entry's counter
-- ARGV[1]  JSON, for each entry: the name of an ending and an amount, unless they
--          are those of the entry before; an id; seats
-- Reply    for each entry that was not held to the end: its place, and what its ending returned
--
-- include: endings

local input = cjson.decode(ARGV[1])
local keys = KEYS
local reply = {}
local ending, amount
local at = 1

for index = 1, #keys do
  if endings[input[at]] then
    ending = endings[input[at]]
    amount = input[at + 1]
    at = at + 2
  end
  local lost = ending(keys[index], input[at], input[at + 1], amount)
  if lost ~= HELD then
    reply[#reply + 1] = index
    reply[#reply + 1] = lost
  end
  at = at + 2
end
return reply
