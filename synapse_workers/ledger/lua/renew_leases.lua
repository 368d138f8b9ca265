-- Extends a worker's leases.
--
-- args.leases     a list of { run_id, step_number, token }
-- args.lease_ms   the new duration, from now
--
-- Returns the tokens whose leases are lost.
-- uses: leases
local lost_tokens = {}
for _, lease in ipairs(args.leases) do
  local run, step = load_leased_step(lease.run_id, lease.step_number, lease.token)
  if run then set_timer(run, step, now + args.lease_ms) else lost_tokens[#lost_tokens + 1] = lease.token end
end
return lost_tokens
