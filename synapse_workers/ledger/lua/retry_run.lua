-- Reopens a failed run at its dead letters and halted steps, optionally on other workflow versions.
--
-- args.run_id, args.request_token, args.fingerprint   see lib/idempotency.lua
-- args.as_of_ms     optional: do nothing unless the run has been failed since that time
-- args.migrations   a list of { run_id, target_version, expected_event_count, step_placements }, for the run and its
--                   related runs. See RunMigration in ledger/commands.py
-- args.versions     the target versions
-- ARGV[2...]        their definitions, in the same order
--
-- Returns a result of apply_once. The rejection codes are "handled_by_parent", "concurrent_change" if a run has changed
-- since its migration was planned, or else a description of the run's status.
-- uses: idempotency lifecycle
local function migrate_run(run, version, step_placements)
  emit_event(run, nil, 'run_moved', cjson.encode({ from = run.header.version, to = version }))
  change_version(run, version)
  mark_dirty(run)
  for step_number, placement in pairs(step_placements) do
    local step = load_step(run, tonumber(step_number))
    step.queue, step.pool, step.home, step.memory = placement.queue, placement.pool, nil, placement.memory
    step.expires, step.timeout, step.limit = placement.expires, placement.timeout, placement.limit
    scope_flow_controls(run, step)
  end
end

return apply_once(function(run)
  -- In a bulk retry, the retry of its parent may already have reopened this run.
  if args.as_of_ms and (run.header.status ~= 'failed' or run.header.ended > args.as_of_ms) then return nil end
  if run.header.status ~= 'failed' then return run.header.status end
  if run.header.active == 0 and not run.header.halted then return 'failed with no step to resume' end
  -- A child run is reopened through its root run, and only if no ancestor has handled its failure.
  local root_run, parent, step = run, load_parent(run)
  while parent do
    if not (parent.header.status == 'failed' and (step.dead or is_unfinished(step))) then
      return 'handled_by_parent'
    end
    root_run, parent, step = parent, load_parent(parent)
  end
  for _, migration in ipairs(args.migrations) do
    local migrated_run = load_run(migration.run_id)
    if not migrated_run or migrated_run.header.events ~= migration.expected_event_count or migrated_run.header.walk then
      return 'concurrent_change'
    end
  end
  for i, version in ipairs(args.versions) do
    plan_write('HSETNX', 'synapse:definition:' .. version, 'json', ARGV[i + 1])
  end
  for _, migration in ipairs(args.migrations) do
    migrate_run(load_run(migration.run_id), migration.target_version, migration.step_placements)
  end
  reopen_run(root_run)
end)
