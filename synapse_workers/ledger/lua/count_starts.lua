-- Counts starts of the work that a guarantee limits with at_most. Fenced.
--
-- args.location      the role or tool that the guarantee limits
-- args.call_index    identifies the call within the step. Each call counts once, however often it is attempted
-- args.start_count   the number of starts to add
-- args.limit         the maximum for the run. A total above it is returned, but not stored
--
-- Returns { the run's total, including these starts }, or 0 if the lease is lost.
-- uses: leases
local run = load_leased_step(args.run_id, args.step_number, args.token)
if not run then return 0 end
local total_field, call_field =
  'starts:' .. args.location, args.step_number .. ':started:' .. args.call_index .. ':' .. args.location
local total = tonumber(read_field(run, total_field) or 0)
if read_field(run, call_field) then return { total } end
total = total + args.start_count
if total <= args.limit then
  run.fields[total_field], run.fields[call_field] = total, 1
  mark_dirty(run)
end
return { total }
