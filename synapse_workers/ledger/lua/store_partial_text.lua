-- Stores the text that a running step's model has streamed so far, for ledger/event_feed.py to read. The text is
-- deleted when the step next stores events, or its lease ends. Fenced.
--
-- args.turn   the number of the model's turn
-- ARGV[2]     the whole text of that turn so far, as a JSON string
--
-- Returns 1, or 0 if the lease is lost.
-- uses: leases
local run, step = load_leased_step(args.run_id, args.step_number, args.token)
if not run then return 0 end
local metadata_json = cjson.encode({
  step = step.number, role = step.role, turn = args.turn, time = now, after = run.header.events
})
plan_write('HSET', 'synapse:live:' .. run.id, step.number, '{"text":' .. ARGV[2] .. ',' .. string.sub(metadata_json, 2))
-- The key expires by itself, in case the run expires before the text is deleted.
plan_write('PEXPIRE', 'synapse:live:' .. run.id, 86400000)
-- Incrementing `shown` changes the header, which ledger/watcher.py polls.
step.live, run.header.shown = true, (run.header.shown or 0) + 1
mark_dirty(run)
return 1
