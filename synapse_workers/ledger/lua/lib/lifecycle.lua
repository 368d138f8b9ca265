-- Ends and reopens runs, and reconciles their steps with the run's status.
--
-- A run may have more steps than one script should process. So its header changes at once, and its steps are then
-- reconciled incrementally, by this script and afterwards by the sweeper. Two header fields exist only meanwhile:
--   walk   the number of the next step to reconcile
--   moot   the steps to cancel: ROLE, or "#N" for the items of fan-out N -> the highest step number that is affected
-- prelude.lua documents the other stored fields.
-- uses: routing retention

-- The number of steps that this script may still process.
local work_budget = 1000

local function is_cancellation_pending(run, step)
  local cutoffs = run.header.moot
  if run.header.status == 'cancelled' or not cutoffs then return run.header.status == 'cancelled' end
  -- A running item may finish, so that its result is recorded.
  local item_cutoff = step.parent and step.status ~= 'running' and cutoffs['#' .. step.parent] or 0
  return step.number <= math.max(cutoffs[step.role] or 0, item_cutoff)
end

local function is_unfinished(step)
  return ACTIVE_STEP_STATUSES[step.status] or step.status == 'halted'
end

-- Marks the existing steps of `group`, a role or "#N", for cancellation. Steps created later are not affected.
local function mark_for_cancellation(run, group)
  run.header.moot = run.header.moot or {}
  run.header.moot[group] = run.header.steps
end

-- Replaces each blob reference in `text` by its value. See ledger/blobs.py.
local function inline_blobs(run, text)
  return (string.gsub(text, '\1(%x+)\1', function(digest)
    return inline_blobs(run, read_field(run, 'blob:' .. digest))
  end))
end

-- Adds a "child_ended" event to the history of `step`, and resumes the step. `child` is nil if it has expired.
local function notify_child_ended(run, step, child)
  local status = child and child.header.status or 'expired'
  local result_field = status == 'completed' and child.header.output .. ':out' or 'error'
  -- If the parent passed guarantees down (`bequest`), it needs the taint labels of the child's output.
  local taint_labels = status == 'completed' and child.header.parent.bequest
    and load_step(child, child.header.output).trail
  emit_event(run, step, 'child_ended', '{"run_id":"' .. step.child .. '","status":"' .. status .. '",'
    .. (taint_labels and '"marks":' .. taint_labels .. ',"' or '"')
    .. (status == 'completed' and 'output' or 'error') .. '":'
    .. (child and inline_blobs(child, read_field(child, result_field)) or 'null') .. '}')
  add_last_event_to_history(run, step)
  step.child_failed = status ~= 'completed' or nil
  if step.status == 'waiting' and step.idle then resume_step(run, step) else mark_dirty(run) end
end

-- Returns the run and the step that started `run`, or nothing.
local function load_parent(run)
  local parent = run.header.parent
  if parent then return load_step_by_id(parent.run_id .. ':' .. parent.step) end
end

-- `error_json` is a JSON string, or nil for a completed run.
local function end_run(run, status, error_json)
  local header = run.header
  set_status(run, status)
  header.ended, run.fields.error = now, error_json
  emit_event(run, nil, 'run_' .. status, error_json and '{"error":' .. error_json .. '}')
  local parent, step = load_parent(run)
  apply_retention(run, parent)
  if step and step.child == run.id and is_unfinished(step) and not header.halted then
    notify_child_ended(parent, step, run)
  end
  if header.traced then
    -- A worker exports the run's span, whichever script ended the run. The list is capped and expires, in case no
    -- worker exports traces any longer.
    plan_best_effort('LPUSH', 'synapse:ended', run.id .. ' ' .. cjson.encode(header))
    plan_best_effort('LTRIM', 'synapse:ended', 0, 9999)
    plan_best_effort('PEXPIRE', 'synapse:ended', 86400000)
  end
end

local function end_run_if_no_active_steps(run)
  if run.header.active > 0 or not OPEN_RUN_STATUSES[run.header.status] then return end
  if run.header.output then return end_run(run, 'completed') end
  end_run(run, 'failed', '"Every branch ended before it reached complete."')
end

-- Forward declarations: reconciling a step can cancel, halt or reopen its child run.
local cancel_run, halt_run, reopen_run

-- Clears a step's failure and leaves it halted. Reopens its child run too, if that has failed.
local function reset_for_retry(run, step)
  run.fields[step.number .. ':error'], run.fields[step.number .. ':out'] = false, false
  if step.dead then adjust_outcome_count(run, step.outcome, -1) end
  emit_event(run, step, 'step_retried')
  add_last_event_to_history(run, step)
  if step.home then step.queue, step.pool = string.match(step.home, '(%S+) (%S+)') end
  -- A fan-out that is oversized, or that has failed with unfinished items, must fan out again.
  if step.fault == 'size' or step.dead and step.partial and run.header.format >= 3 then
    step.need, step.have, step.bytes, step.partial = nil, nil, nil, nil
  end
  step.dead, step.fault, step.home, step.failures, step.lost, step.strangers = nil, nil, nil, nil, nil, nil
  step.status, step.outcome, step.ended, step.closed, step.counted, step.fresh = 'halted', nil, nil, nil, nil, true
  local child = step.child_failed and load_run(step.child)
  step.due, step.child_failed = nil, nil
  if child and child.header.status == 'failed' and child.header.active > 0 then reopen_run(child) end
end

-- Cancels, halts or restarts a step, as the run's header requires.
local function reconcile_step(run, step)
  local status = step.status
  local child = step.child and (step.dead or is_unfinished(step)) and load_run(step.child)
  local is_child_open = child and OPEN_RUN_STATUSES[child.header.status]
  local is_child_halted = child and child.header.halted
  if is_cancellation_pending(run, step) then
    if not is_unfinished(step) then return end
    if step.repeat_approval or child and child.header.repeat_approvals then
      run.fields[step.number .. ':error'] = cjson.encode(
        'The result of its side effect is unknown. It was cancelled while it waited for '
          .. (step.waiting_for or 'its child') .. '.'
      )
    end
    detach_step(run, step)
    step.status, step.ended, run.header.active = 'cancelled', now, run.header.active - 1
    if is_child_open or is_child_halted then cancel_run(child, '"Its parent no longer wants it."') end
  elseif not OPEN_RUN_STATUSES[run.header.status] then
    if is_child_open and run.header.format >= 3 then halt_run(child) end
    -- A running step may finish. Queued and waiting steps halt, so that a retry can resume them.
    if status ~= 'queued' and status ~= 'waiting' then return end
    detach_step(run, step)
    step.status = 'halted'
  else
    if is_child_halted then reopen_run(child) end
    if not (step.dead or status == 'halted') then return end
    if step.dead or step.child_failed then reset_for_retry(run, step) end
    step.deadline = nil
    if step.need and step.have < step.need and not step.fault then
      step.closed, step.counted = nil, nil
      wait_for_arrivals(run, step)
    else
      step.counted = nil
      enqueue_step(run, step)
    end
  end
end

-- Reconciles steps from `first_step_number` (default 1) while `work_budget` lasts, and sets a timer for the remainder.
local function reconcile_steps(run, first_step_number)
  local header, step_number = run.header, first_step_number or 1
  while step_number <= header.steps and work_budget > 0 do
    reconcile_step(run, load_step(run, step_number))
    step_number, work_budget = step_number + 1, work_budget - 1
  end
  header.walk = step_number <= header.steps and step_number or nil
  if header.walk then tx.timers[run.id .. ':0'] = now else header.moot = nil end
  mark_dirty(run)
end

-- Fails a child run because its parent has failed. The parent's step is not notified, and still waits for the child.
function halt_run(run)
  run.header.halted = true
  end_run(run, 'failed', cjson.encode(
    'Halted because its parent, run ' .. run.header.parent.run_id .. ', failed. A retry of either run resumes both.'
  ))
  reconcile_steps(run)
end

function cancel_run(run, reason_json)
  -- A halted run has already ended, and end_run() applies its retention again.
  if run.header.halted then cancel_expiry(run) end
  run.header.halted = nil
  end_run(run, 'cancelled', reason_json)
  reconcile_steps(run)
end

function reopen_run(run)
  set_status(run, 'running')
  cancel_expiry(run)
  run.header.ended, run.header.retried, run.fields.error = nil, now, false
  emit_event(run, nil, 'run_retried')
  run.header.halted = nil
  reconcile_steps(run)
  -- The last running step of a halted run may have finished in the meantime.
  end_run_if_no_active_steps(run)
end
