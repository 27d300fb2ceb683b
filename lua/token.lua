-- The prelude of the scripts around a recount. The token is the field that says
-- a recount is running, and what it noted when it began.

-- load_token returns nil if there is none, or if it was taken on another server:
-- what that recount has read may be older than the writes that were lost.
local function load_token(counter)
  local server, began, deadline, settled, freed =
    string.match(redis.call('HGET', counter.key, 'recount') or '', '^(%S+) (%d+) (%d+) (%d+) (%d+)$')
  if server ~= server_identity() then
    return nil
  end
  return {
    began = tonumber(began), deadline = tonumber(deadline), settled = tonumber(settled), freed = tonumber(freed),
  }
end

local function format_token(counter, deadline)
  return string.format('%s %d %d %d %d', server_identity(), counter.now, deadline, counter.settled, counter.freed)
end
