-- What a script knows of its server. Each is asked for at most once in a call.

-- server_identity changes whenever acknowledged writes may have been lost.
local identity, info
local function server_identity()
  if not identity then
    info = redis.pcall('INFO', 'replication')
    local at = type(info) == 'string' and string.find(info, 'master_replid:', 1, true)
    identity = at and string.sub(info, at + 14, at + 21) or '-'
  end
  return identity
end

-- server_number is the identity for a reply, and 0 if there is none.
local function server_number()
  return tonumber(server_identity(), 16) or 0
end

-- is_blind reports whether a real server has no identity. miniredis has none
-- either, and says so in words of its own.
local function is_blind()
  return server_identity() == '-'
    and not string.find(type(info) == 'table' and info.err or '', 'section (replication) is not supported', 1, true)
end

local microseconds
local function server_microseconds()
  if not microseconds then
    local time = redis.call('TIME')
    microseconds = tonumber(time[1]) * 1000000 + tonumber(time[2])
  end
  return microseconds
end

local function wall_time()
  return math.floor(server_microseconds() / 1000)
end

-- The field basis describes the last recount. It begins with what that recount
-- depends on besides the database.
local function basis_prefix(rule)
  return server_identity() .. '/' .. rule.base .. ' '
end

-- basis_pattern matches a basis that suits the rule, and captures when the recount
-- began, and the limit unless the rule has its own.
local function basis_pattern(rule)
  if not rule.pattern then
    local prefix = string.gsub(basis_prefix(rule), '%-', '%%-')
    rule.pattern = '^' .. prefix .. '%d+ (%d+) ' .. (rule.max and '' or '(%-?%d+)$')
  end
  return rule.pattern
end
