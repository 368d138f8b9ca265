-- Enqueues steps, makes them wait, and wakes them. Messages collect in `tx.outbox` and timers in `tx.timers`, until the
-- flush hook writes them. prelude.lua documents the stored fields of runs and steps.
-- uses: runs
local TIMERS_KEY = 'synapse:timers'

-- Each step has one timer, whose meaning depends on its status. A `due_at` of false removes it.
local function set_timer(run, step, due_at)
  tx.timers[get_step_id(run, step)] = due_at
end

local function remove_waiter(subject, step_id)
  plan_write('ZREM', 'synapse:waiters:' .. subject, step_id)
  tx.removed_waiters[subject .. ' ' .. step_id] = true
end

-- Deletes the text that store_partial_text.lua has stored for the step.
local function clear_partial_text(run, step)
  if step.live then plan_write('HDEL', 'synapse:live:' .. run.id, step.number) end
  step.live = nil
end

-- Adds `delta` to the number of pending approvals to repeat, in `run` and in each of its ancestors.
local function adjust_repeat_approval_count(run, delta)
  while run do
    local header = run.header
    local count = (header.repeat_approvals or 0) + delta
    header.repeat_approvals = count > 0 and count or nil
    if delta < 0 then header.released = now end
    mark_dirty(run)
    run = header.parent and load_run(header.parent.run_id)
  end
end

-- Removes a step from its queue, its lease or its wait. The caller then sets its new status.
local function detach_step(run, step)
  if step.message and not tx.outbox[step.message] then
    plan_write('ZREM', 'synapse:sent:' .. step.queue, step.message)
  end
  set_timer(run, step, false)
  clear_partial_text(run, step)
  for _, subject in ipairs(step.subjects or {}) do remove_waiter(subject, get_step_id(run, step)) end
  if step.repeat_approval then
    step.repeat_approval = nil
    adjust_repeat_approval_count(run, -1)
  end
  if step.person then
    run.header.people, run.fields[step.number .. ':question'], step.due = run.header.people - 1, false, nil
    if run.header.people == 0 and run.header.status == 'waiting' then set_status(run, 'running') end
  end
  step.message, step.token, step.worker, step.batch, step.turn, step.alone = nil, nil, nil, nil, nil, nil
  step.waiting_for, step.subjects, step.person, step.asked, step.idle, step.listens = nil, nil, nil, nil, nil, nil
end

-- Sends a message for the step, or halts the step if its run has ended. `is_urgent` puts the message at the front of
-- the queue, for a step that has already waited in it once.
local function enqueue_step(run, step, is_urgent)
  if not OPEN_RUN_STATUSES[run.header.status] then
    step.status = 'halted'
    return
  end
  run.header.messages = run.header.messages + 1
  step.status, step.message = 'queued', get_step_id(run, step) .. ':' .. run.header.messages
  tx.outbox[#tx.outbox + 1] = { run = run, step = step, id = step.message, is_urgent = is_urgent }
  tx.outbox[step.message] = true
  if step.expires and not step.fault then
    step.deadline = step.deadline or now + step.expires
    set_timer(run, step, step.deadline)
  end
end

-- The only wait primitive. The step waits until one of `subjects` wakes it, or until `due_at`; both are optional.
-- The waiter with the lowest `wake_order` is woken first: by default, the step that started first.
local function start_wait(run, step, subjects, due_at, wake_order)
  if not OPEN_RUN_STATUSES[run.header.status] then
    step.status = 'halted'
    return
  end
  step.status, step.subjects = 'waiting', subjects
  for _, subject in ipairs(subjects or {}) do
    plan_write('ZADD', 'synapse:waiters:' .. subject, wake_order or step.started or now, get_step_id(run, step))
  end
  if due_at then set_timer(run, step, due_at) end
end

local function resume_step(run, step)
  detach_step(run, step)
  enqueue_step(run, step, true)
  mark_dirty(run)
end

-- Returns the run and the step at the front of the subject's wait queue, and removes stale entries before it.
local function find_first_waiter(subject)
  for index = 0, 99 do
    local step_id = redis.call('ZRANGE', 'synapse:waiters:' .. subject, index, index)[1]
    if not step_id then return nil end
    if not tx.removed_waiters[subject .. ' ' .. step_id] then
      local run, step, is_newer_format = load_step_by_id(step_id)
      for _, step_subject in ipairs(step and step.subjects or {}) do
        if step_subject == subject then return run, step end
      end
      if not is_newer_format then remove_waiter(subject, step_id) end
    end
  end
end

local function wake_first_waiter(subject)
  local run, step = find_first_waiter(subject)
  if run then resume_step(run, step) end
end

-- Returns the name of the run's workflow, prefixed with its project's scope (ledger/projects.py).
local function get_scoped_name(run)
  return (run.header.scope or '') .. run.header.workflow
end

-- Prefixes the names of a step's conversation and limiter with its project's scope.
local function scope_flow_controls(run, step)
  local scope = run.header.scope
  if scope and step.memory then step.memory = scope .. step.memory end
  if scope and step.limit then step.limit.name = scope .. step.limit.name end
end

-- Numbers a new step and adds it to the run. args.identity is that of the step whose script creates it.
local function add_step(run, step)
  scope_flow_controls(run, step)
  run.header.steps, run.header.active = run.header.steps + 1, run.header.active + 1
  step.number, step.attempts, step.fresh = run.header.steps, 0, true
  step.after = args.identity or ''
  run.steps[step.number] = step
  return step
end

-- Returns "" if `message` has no id, since any client can push arbitrary text to a queue.
local function parse_message_id(message)
  return string.match(message, '"id": "([^"]*)"') or ''
end

flush_hooks[#flush_hooks + 1] = function()
  local is_listed, queue_pools = {}, {}
  for _, entry in ipairs(tx.outbox) do
    local step, message_id = entry.step, entry.id
    -- The message is dropped if the step was claimed or detached later in this transaction.
    if step.message == message_id then
      local sent_key = 'synapse:sent:' .. step.queue
      local message = build_celery_message(entry.run.header.workflow .. '.' .. step.role, step.queue, message_id)
      plan_best_effort(entry.is_urgent and 'RPUSH' or 'LPUSH', step.queue, message)
      -- An urgent message takes the oldest score, so that scores keep the order of the queue.
      plan_write(
        'ZADD', sent_key, entry.is_urgent and redis.call('ZRANGE', sent_key, 0, 0, 'WITHSCORES')[2] or now_text,
        message_id
      )
      if not is_listed[step.queue] then
        is_listed[step.queue], queue_pools[#queue_pools + 1], queue_pools[#queue_pools + 2] =
          true, step.queue, step.pool
      end
    end
  end
  plan_in_batches(plan_write, 'HSET', 'synapse:queues', queue_pools)
  local added_timers, removed_timers = {}, {}
  for timer_name, due_at in pairs(tx.timers) do
    if due_at then
      added_timers[#added_timers + 1] = due_at
      added_timers[#added_timers + 1] = timer_name
    else
      removed_timers[#removed_timers + 1] = timer_name
    end
  end
  plan_in_batches(plan_write, 'ZADD', TIMERS_KEY, added_timers)
  plan_in_batches(plan_write, 'ZREM', TIMERS_KEY, removed_timers)
end
