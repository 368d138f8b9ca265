-- Flow control: pauses, concurrency and rate limits, and conversation locks. A step that one of them holds waits
-- outside its Celery queue, in a wait queue ("waiters:SUBJECT"), so it delays no other step.
--
-- KEYS
--   paused       string  JSON: "WORKFLOW" or "WORKFLOW.ROLE" -> when it was paused. The prelude reads it into `pauses`
--   limit:NAME   hash    a limiter: the number of permits in use (`places`), how many of those belong to steps that no
--                        worker has claimed (`unstarted`), and the earliest time of the `next` start
--   turn:NAME    string  a conversation lock: "ID:N" of the step that owns it
--   held         hash    "WORKFLOW.ROLE" -> the number of its held steps
--
-- The wait subjects are "pause:NAME", "limit:NAME" and "turn:NAME". Each is also the name of a timer, which advances
-- its wait queue.
--
-- STEP FIELDS
--   limit      the limiter's `name`, its `concurrency`, and the minimum `gap` between two starts
--   place      the step's permit: "given" when it is enqueued, then "taken" when it is claimed. The permit is returned
--              when the step ends, fails an attempt, or waits for an approval
--   held       true while it is in one of these wait queues
--   memory     the name of its conversation
--   speaking   true while it owns the conversation lock, which it keeps through every wait until it ends
--   deferrable true for a window that does not time out while a step of its run is held or needs approval to repeat
--
-- RUN HEADER FIELDS
--   gated      true once flow control has applied to any of its steps
--   pause      the name of the last pause that held one of its steps
--   holds      the number of its held steps
--   released   when one of its held steps was last released, or an approval to repeat last ended
-- uses: steps

-- The maximum number of steps that one script releases from a wait queue.
local RELEASE_BATCH_SIZE = 200
-- Timers fire up to this late. A limiter with a shorter gap may catch up by this much, or it would miss its rate.
local TIMER_SLACK_MS = 250

local function is_paused(name)
  return pauses and pauses[name]
end

local function get_topic(run, step)
  return get_scoped_name(run) .. '.' .. step.role
end

-- `new_waiters` lists the steps that join the wait queue in this transaction, which a read would not see.
local function load_limiter(subject)
  tx.limiters = tx.limiters or {}
  if not tx.limiters[subject] then
    local stored = redis.call('HMGET', 'synapse:' .. subject, 'places', 'unstarted', 'next')
    tx.limiters[subject] = {
      permits = tonumber(stored[1] or 0), unstarted = tonumber(stored[2] or 0), next_start = tonumber(stored[3] or 0),
      has_waiters = redis.call('EXISTS', 'synapse:waiters:' .. subject) == 1, new_waiters = {},
    }
  end
  return tx.limiters[subject]
end

local function get_earliest_start(limiter, limit)
  return math.max(limiter.next_start, now - (limit.gap <= TIMER_SLACK_MS and TIMER_SLACK_MS or 0))
end

local function is_at_max_concurrency(limiter, limit)
  return limit.concurrency and limiter.permits >= limit.concurrency
end

-- Unclaimed steps count against the rate too. Otherwise they would all start at once when a worker appears.
local function has_capacity(limiter, limit)
  return not is_at_max_concurrency(limiter, limit)
    and get_earliest_start(limiter, limit) + limiter.unstarted * limit.gap <= now
end

local function grant_permit(run, step, limiter)
  limiter.permits, limiter.unstarted, limiter.next_start =
    limiter.permits + 1, limiter.unstarted + 1, get_earliest_start(limiter, step.limit)
  step.place, run.header.gated = 'given', true
end

local function adjust_held_count(run, step, delta)
  tx.held_deltas = tx.held_deltas or {}
  tx.held_deltas[get_topic(run, step)] = (tx.held_deltas[get_topic(run, step)] or 0) + delta
  step.held = delta > 0 or nil
  run.header.holds = math.max((run.header.holds or 0) + delta, 0)
  if delta < 0 then run.header.released = now end
end

-- Moves a step to the wait queue of `subject`, and returns true. That queue is ordered by the age of the run, and
-- then by the index of a fan-out item.
local function hold_step(run, step, subject, reason)
  detach_step(run, step)
  start_wait(run, step, { subject }, nil, run.header.rank + (step.item or 0))
  step.waiting_for, step.deadline, run.header.gated = reason, nil, true
  if not step.held then adjust_held_count(run, step, 1) end
  mark_dirty(run)
  return true
end

local function hold_if_paused(run, step)
  if not pauses then return false end
  for _, name in ipairs({ get_scoped_name(run), get_topic(run, step) }) do
    if is_paused(name) then
      run.header.pause = name
      return hold_step(run, step, 'pause:' .. name, name .. ' to be resumed')
    end
  end
end

local function load_conversation_lock(subject)
  tx.conversation_locks = tx.conversation_locks or {}
  if not tx.conversation_locks[subject] then
    local owner = redis.call('GET', 'synapse:' .. subject)
    -- An expired run cannot release its lock, so the lock is free if the owner's run no longer exists.
    local run, _, is_newer_format = load_step_by_id(owner or '')
    tx.conversation_locks[subject] = {
      owner = (run or is_newer_format) and owner,
      has_waiters = redis.call('EXISTS', 'synapse:waiters:' .. subject) == 1, new_waiters = {},
    }
  end
  return tx.conversation_locks[subject]
end

local function grant_conversation_lock(run, step, lock)
  lock.owner, step.speaking, run.header.gated = get_step_id(run, step), true, true
end

-- Grants the step its conversation lock, or holds the step and returns true.
local function hold_if_conversation_locked(run, step)
  if not step.memory or step.speaking or step.fault then return false end
  local lock = load_conversation_lock('turn:' .. step.memory)
  if not (lock.owner or lock.has_waiters) then return grant_conversation_lock(run, step, lock) end
  lock.has_waiters, lock.new_waiters[#lock.new_waiters + 1] = true, get_step_id(run, step)
  return hold_step(run, step, 'turn:' .. step.memory, 'an earlier turn of its conversation')
end

-- Lets a queued step proceed, or holds it and returns true. The conversation lock is checked first, so that a pause
-- preserves the order of a conversation, and no step has a permit that it cannot use.
local function hold_if_blocked(run, step)
  if hold_if_conversation_locked(run, step) or hold_if_paused(run, step) then return true end
  if not step.limit or step.place or step.fault then return false end
  local limiter = load_limiter('limit:' .. step.limit.name)
  if limiter.has_waiters or not has_capacity(limiter, step.limit) then
    limiter.has_waiters, limiter.new_waiters[#limiter.new_waiters + 1] = true, get_step_id(run, step)
    return hold_step(run, step, 'limit:' .. step.limit.name, 'its turn under the limit of ' .. step.role)
  end
  -- Idle time does not accumulate into a burst.
  if limiter.unstarted == 0 then limiter.next_start = math.max(limiter.next_start, now) end
  grant_permit(run, step, limiter)
end

-- A window must not time out because flow control holds its sources. Returns true if the window continues to wait:
-- its timeout restarts when the pause ends or, if it is `deferrable`, when the run's last held step is released and
-- its last approval to repeat is answered.
local function defer_window_timeout(run, window)
  if window.closed then return false end
  local header = run.header
  if header.pause and is_paused(header.pause) then
    detach_step(run, window)
    start_wait(run, window, { 'pause:' .. header.pause })
    mark_dirty(run)
    return true
  end
  local is_blocked = (header.holds or 0) > 0 or header.repeat_approvals
  local due_at = window.deferrable and (is_blocked and now or header.released or 0) + window.timeout
  if not due_at or due_at <= now then return false end
  set_timer(run, window, due_at)
  return true
end

-- A failed run with a retention under a day could expire while a step still runs, which would leak the step's
-- permit or lock. Such a step therefore gives them up at once.
local function may_keep_resources(run, step)
  return ACTIVE_STEP_STATUSES[step.status]
    and (OPEN_RUN_STATUSES[run.header.status] or (run.header.retention or math.huge) >= 86400000)
end

local function may_keep_permit(run, step)
  if step.status == 'waiting' then return not (step.person or step.fresh or step.held) end
  return may_keep_resources(run, step)
end

-- Updates the held count, the conversation lock and the limiter to match the step's status after this transaction.
local function sync_flow_control(run, step)
  if step.held and step.status ~= 'waiting' then adjust_held_count(run, step, -1) end
  if step.speaking and not may_keep_resources(run, step) then
    load_conversation_lock('turn:' .. step.memory).owner, step.speaking = false, nil
  end
  if not step.place then return end
  local is_starting, is_returning_permit =
    step.place == 'given' and step.status == 'running', not may_keep_permit(run, step)
  if not (is_starting or is_returning_permit) then return end
  local limiter = load_limiter('limit:' .. step.limit.name)
  if step.place == 'given' then limiter.unstarted = limiter.unstarted - 1 end
  if is_starting then limiter.next_start = get_earliest_start(limiter, step.limit) + step.limit.gap end
  if is_returning_permit then limiter.permits = limiter.permits - 1 end
  step.place = not is_returning_permit and 'taken' or nil
end

-- Calls `release_waiter(run, step)` for each step at the front of a wait queue, until it returns false. If the queue
-- is longer than `batch_size`, a timer makes the sweeper continue.
local function advance_wait_queue(subject, new_waiters, batch_size, release_waiter)
  local step_ids = redis.call('ZRANGE', 'synapse:waiters:' .. subject, 0, batch_size - 1)
  local has_more = #step_ids == batch_size
  for _, step_id in ipairs(has_more and {} or new_waiters) do step_ids[#step_ids + 1] = step_id end
  for _, step_id in ipairs(step_ids) do
    local run, step, is_newer_format = load_step_by_id(step_id)
    if step and step.subjects and step.subjects[1] == subject then
      if release_waiter(run, step) == false then return end
    elseif not is_newer_format then
      remove_waiter(subject, step_id)
    end
  end
  if has_more then tx.timers[subject] = now end
end

local function release_limiter_waiters(subject, limiter)
  advance_wait_queue(subject, limiter.new_waiters, RELEASE_BATCH_SIZE, function(run, step)
    if not has_capacity(limiter, step.limit) then
      -- A timer is needed only if time alone frees capacity. Otherwise a step's start or end advances the queue.
      local available_at = math.ceil(limiter.next_start + limiter.unstarted * step.limit.gap)
      if available_at > now and not is_at_max_concurrency(limiter, step.limit) then
        tx.timers[subject] = available_at
      end
      return false
    end
    if hold_if_paused(run, step) then return end
    detach_step(run, step)
    -- It goes to the back of the Celery queue, so that limit keys are served round-robin when workers are scarce.
    enqueue_step(run, step)
    if step.status == 'queued' then grant_permit(run, step, limiter) end
    adjust_held_count(run, step, -1)
    mark_dirty(run)
  end)
end

local function transfer_conversation_lock(subject, lock)
  advance_wait_queue(subject, lock.new_waiters, RELEASE_BATCH_SIZE, function(run, step)
    if lock.owner then return false end
    detach_step(run, step)
    enqueue_step(run, step)
    adjust_held_count(run, step, -1)
    mark_dirty(run)
    if step.status ~= 'queued' then return end
    grant_conversation_lock(run, step, lock)
    hold_if_blocked(run, step)
  end)
end

-- Handles the timer of a wait subject. Loading a limiter or a lock is enough: the flush hook advances its queue.
local function handle_flow_control_timer(subject)
  local kind, name = string.match(subject, '^(%l+):(.*)')
  if kind == 'limit' then return load_limiter(subject) end
  if kind == 'turn' then return load_conversation_lock(subject) end
  if kind ~= 'pause' or is_paused(name) then return end
  advance_wait_queue(subject, {}, RELEASE_BATCH_SIZE, function(run, step)
    detach_step(run, step)
    if step.window and not step.closed then
      start_wait(run, step, nil, now + step.timeout)
    else
      enqueue_step(run, step)
    end
    mark_dirty(run)
  end)
end

local function store_limiter(key, limiter)
  plan_write('HSET', key, 'places', limiter.permits, 'unstarted', limiter.unstarted, 'next', limiter.next_start)
  if limiter.permits > 0 then return plan_write('PERSIST', key) end
  plan_write('PEXPIREAT', key, math.ceil(math.max(limiter.next_start, now)) + TIMER_SLACK_MS)
end

-- This hook runs first, because it changes the runs and messages that the other hooks store.
table.insert(flush_hooks, 1, function()
  for _, entry in ipairs(tx.outbox) do
    if entry.step.message == entry.id then hold_if_blocked(entry.run, entry.step) end
  end
  for _, run in ipairs(tx.dirty_runs) do
    if run.header.gated then
      for _, step in pairs(run.steps) do sync_flow_control(run, step) end
    end
  end
  if not (tx.limiters or tx.held_deltas or tx.conversation_locks) then return end
  for subject, lock in pairs(tx.conversation_locks or {}) do
    if lock.has_waiters and not lock.owner then transfer_conversation_lock(subject, lock) end
    if lock.owner then
      plan_write('SET', 'synapse:' .. subject, lock.owner)
    else
      plan_write('DEL', 'synapse:' .. subject)
    end
  end
  for subject, limiter in pairs(tx.limiters or {}) do
    if limiter.has_waiters then release_limiter_waiters(subject, limiter) end
    store_limiter('synapse:' .. subject, limiter)
  end
  for topic, delta in pairs(tx.held_deltas or {}) do
    local held_count = (redis.call('HGET', 'synapse:held', topic) or 0) + delta
    if held_count > 0 then
      plan_write('HSET', 'synapse:held', topic, held_count)
    else
      plan_write('HDEL', 'synapse:held', topic)
    end
  end
end)
