-- The prelude of the scripts around a recount. The token is the field that says
-- a recount is running, and what it noted when it began.
--
-- include: counter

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

-- held_token returns the token only if the recount with that serial still has it.
local function held_token(counter, serial)
  return exists(counter) and counter.serial == serial and load_token(counter)
end

local function format_token(token)
  return string.format('%s %d %d %d %d', server_identity(), token.began, token.deadline, token.settled, token.freed)
end
