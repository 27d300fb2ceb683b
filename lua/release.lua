-- Notes a delete. The bound stays: freed only makes a recount worth running, so
-- a repeated or mistaken release admits nobody.
--
-- KEYS  the counters
-- ARGV  the amount for each
-- Reply nothing
--
-- include: number

for index, key in ipairs(KEYS) do
  local fields = redis.pcall('HMGET', key, 'bound', 'freed')
  if fields[1] then
    local freed = (whole(fields[2]) or 0) + tonumber(ARGV[index])
    redis.call('HSET', key, 'freed', digits(math.min(freed, LARGEST)))
  end
end
return {}
