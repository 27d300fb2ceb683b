-- Corrects a charge on a kind that is spent.

-- correct_charge turns a charge of amount into one of used. More goes to the window
-- that is current, and less never frees a later one.
local function correct_charge(counter, amount, used, epoch, at, nonce)
  local kind = counter.rule.kind
  if used > amount then
    kind.charge(counter, used - amount, nonce)
  else
    kind.refund(counter, amount - used, epoch, at)
  end
end
