-- Appends events to the history of a running step, so that another worker can resume from them. Fenced.
--
-- args.batch_id                  a random id, by which a resent script is recognized
-- args.is_isolated               true if no other step runs in the worker, so a lost lease is attributed to this step
-- args.exchange                  optional: the step's unfinished turn, to store in its conversation
-- args.blobs, args.model_calls   see store_step_events in lib/leases.lua
-- ARGV[2...]                     the events
--
-- Returns 1, or 0 if the lease is lost.
-- uses: leases
local run, step = load_leased_step(args.run_id, args.step_number, args.token)
if not run then return 0 end
if step.batch ~= args.batch_id then
  step.batch, step.alone = args.batch_id, step.alone or args.is_isolated
  clear_partial_text(run, step)
  store_step_events(run, step, 2)
  if args.exchange then store_exchange(step, args.exchange) end
  mark_dirty(run)
end
return 1
