-- Names the server to the cache.

-- server_id changes whenever acknowledged writes may have been lost. It is '-'
-- where INFO is refused, and '' on miniredis, which has none to give.
local function server_id()
  local info = redis.pcall('INFO', 'replication')
  if type(info) == 'string' then
    return string.match(info, 'master_replid:(%x+)') or '-'
  end
  local refusal = type(info) == 'table' and info.err or ''
  return string.find(refusal, 'section (replication) is not supported', 1, true) and '' or '-'
end
