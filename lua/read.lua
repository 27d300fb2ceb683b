-- Reads counters, and writes nothing.
--
-- KEYS     the counters
-- ARGV[1]  JSON: the rules
-- ARGV[2]  JSON: each counter's rule, by number
-- Reply    a snapshot of each
--
-- include: counter

local rules = cjson.decode(ARGV[1])
local reply = {}
for index, rule in ipairs(cjson.decode(ARGV[2])) do
  append_snapshot(reply, load(KEYS[index], rules[rule]))
end
return reply
