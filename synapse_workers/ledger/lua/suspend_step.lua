-- Ends a running step's lease, and makes the step wait or enqueues it again. Fenced.
--
-- args.delay_ms           the step is enqueued again after this long, unless something wakes it sooner. Absent for
--                         a wait without a deadline
-- args.reason             a description of the wait
-- args.subject            the semaphore's name with args.slot_limit, or the approval's subject with a question
-- args.slot_limit         set to wait for a slot of a semaphore
-- args.subscription       set to wait for signals or a time: see subscribe_step in lib/signals.lua
-- args.child_run          set to start a child run and wait for it: see build_new_run in ledger/commands.py
-- args.queue, args.pool   set to move the step to another queue
-- args.cause              "failure" and "interruption" start a new attempt. "stranger" means that the worker rejected
--                         the run's workflow version
-- args.state_name, args.blobs, args.model_calls   see end_lease in lib/leases.lua
-- ARGV[2]      the approval question, the child's input, or ""
-- ARGV[3]      the child's workflow definition, or ""
-- ARGV[4...]   the step's pending events
--
-- Returns 1, or 0 if the lease is lost.
-- uses: leases signals
local function wait_for_child(run, step, new_run)
  local child, is_newer_format = load_run(new_run.id)
  if step.child ~= new_run.id and not child then
    plan_write('HSETNX', 'synapse:definition:' .. new_run.header.version, 'json', ARGV[3])
    new_run.header.retention = new_run.header.retention or run.header.retention
    child = start_run(new_run, ARGV[2])
    emit_event(run, step, 'child_started', cjson.encode({ run_id = new_run.id, workflow = new_run.header.workflow }))
  end
  -- The reconciliation of a retried run may not have reached this step yet.
  if child and child.header.halted then reopen_run(child) end
  start_wait(run, step)
  step.child, step.idle, step.waiting_for = new_run.id, true, args.reason
  if not (is_newer_format or child and OPEN_RUN_STATUSES[child.header.status]) then
    notify_child_ended(run, step, child)
  end
end

local run, step = load_leased_step(args.run_id, args.step_number, args.token)
if not run then return find_resent_step() and 1 or 0 end

end_lease(run, step, 4)
if args.queue then step.queue, step.pool = args.queue, args.pool end
if args.cause == 'failure' then step.failures = (step.failures or 0) + 1 end
if args.cause == 'stranger' then step.strangers = (step.strangers or 0) + 1 end
step.fresh = args.cause == 'failure' or args.cause == 'interruption' or nil

if OPEN_RUN_STATUSES[run.header.status] and (args.subscription or args.child_run) then
  if args.subscription then
    subscribe_step(run, step, args.subscription)
  else
    wait_for_child(run, step, args.child_run)
  end
  return 1
end

-- A slot may have been released since acquire_slot.lua found none.
local is_slot_free = args.slot_limit and redis.call('SCARD', 'synapse:slots:' .. args.subject) < args.slot_limit
if args.delay_ms == 0 or is_slot_free or not OPEN_RUN_STATUSES[run.header.status] then
  enqueue_step(run, step, true)
  return 1
end
local due_at = args.delay_ms and now + args.delay_ms
start_wait(run, step, args.slot_limit and { args.subject }, due_at)
step.waiting_for = args.reason
if args.slot_limit then
  plan_write('HSET', 'synapse:contended', args.subject, args.slot_limit)
elseif ARGV[2] ~= '' then
  run.fields[step.number .. ':question'], step.due = ARGV[2], due_at
  -- The question id (`asked`) includes the time, because after a failover a different question can be asked at the
  -- same event count.
  step.person, step.asked, run.header.people = args.subject, now + run.header.events, run.header.people + 1
  set_status(run, 'waiting')
  if string.match(args.subject, '^repeat ') then
    step.repeat_approval = true
    adjust_repeat_approval_count(run, 1)
  end
end
return 1
