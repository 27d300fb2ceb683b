-- The usage that a grant on a cap reports, for cap.lua and for reserve.lua's short path.
--
-- include: number

-- brief_cap adds it to a reply, and returns the new size. The fields from the fifth on
-- are settled, freed and doubled.
local function brief_cap(reply, size, max, bound, fields)
  local settled = tonumber(fields[5]) or 0
  local used = settled
  if fields[6] ~= '0' or fields[7] ~= '0' then
    used = math.max(0, settled - (whole(fields[6]) or 0) - (whole(fields[7]) or 0))
  end
  reply[size + 1] = max
  reply[size + 2] = used
  reply[size + 3] = bound - settled
  return size + 3
end
