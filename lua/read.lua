-- Reads counters, and writes nothing.
--
-- KEYS     the counters
-- ARGV[1]  JSON: the rules
-- ARGV[2]  JSON, for each counter: its rule's number, and the amount that is wanted
-- Reply    the state of each
--
-- include: state

local rules = prepare_all(cjson.decode(ARGV[1]))
local input = cjson.decode(ARGV[2])
local reply, size = {}, 0
for index, key in ipairs(KEYS) do
  size = append_state(reply, size, load(key, rules[input[2 * index - 1]]), input[2 * index])
end
return reply
