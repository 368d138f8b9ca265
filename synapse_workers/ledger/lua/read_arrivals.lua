-- Reads a page of the steps that have arrived at a running window or fan-out. Fenced.
--
-- args.first_position   the 1-based position of the first arrival to return
--
-- Returns a JSON list of [step, output], or 0 if the lease is lost.
-- uses: leases
local run, step = load_leased_step(args.run_id, args.step_number, args.token)
return run and read_arrivals(run, step, args.first_position) or 0
