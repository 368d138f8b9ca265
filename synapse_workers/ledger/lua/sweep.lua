-- The sweeper, which every worker runs periodically. It fires due timers, recovers messages that were taken from a
-- queue but never claimed, wakes steps that wait for a free slot, and removes expired runs from the indexes.
--
-- args.max_lost_leases   a step fails after it has lost this many leases
-- args.max_gap_ms        a longer time between two sweeps means that Redis was unavailable or stalled
-- args.grace_ms          how long expired leases are then tolerated, so that their holders can renew them
-- args.has_retention     whether SYNAPSE_RETENTION is set
-- args.supports_info     whether Redis can report its memory use
--
-- Returns { milliseconds until the next timer, error messages }. An error in one run does not affect the others.
--
-- The hash "synapse:sweeps" stores the time of the `last` sweep, the end of the grace period (`patient`), the time of
-- the last maintenance pass (`chores`), and the HSCAN cursors for `queues` and `contended`. `upgrade` is the SCAN
-- cursor of lib/retention_upgrade.lua, or "done". `retention` exists if a worker had SYNAPSE_RETENTION during that
-- scan. `sample` and `baseline` are the last two daily samples of Redis's memory use, as "TIME BYTES", for
-- ledger/memory_forecast.py.
-- uses: leases signals retention_upgrade
local BATCH_SIZE, SWEEPER_KEY = 200, 'synapse:sweeps'
local errors = {}

local last_sweep_at, grace_until, last_maintenance_at, queues_cursor, semaphores_cursor, upgrade_cursor, sample =
  unpack(redis.call('HMGET', SWEEPER_KEY, 'last', 'patient', 'chores', 'queues', 'contended', 'upgrade', 'sample'))
grace_until = tonumber(grace_until or 0)
-- If no worker could sweep, no worker could renew a lease either.
if last_sweep_at and now - last_sweep_at > args.max_gap_ms then grace_until = now + args.grace_ms end
plan_write('HSET', SWEEPER_KEY, 'last', now, 'patient', grace_until)

-- Moves a step to the control queue, where it fails without running. Any worker of the workflow can route a failure,
-- so the step need not wait for a worker of its own role.
local function abort_step(run, step, reason)
  step.fault, step.home = reason, step.queue .. ' ' .. step.pool
  step.queue, step.pool = run.header.workflow .. '._control', 'control'
end

-- The timer means an expired lease for a running step, a lost message or a queue timeout for a queued step, and the
-- deadline for a waiting step.
local function handle_step_timer(run, step)
  local status, approval_subject, was_isolated = step.status, step.person, step.alone
  if status == 'running' then
    local keepalive_until = step.worker and now + redis.call('PTTL', 'synapse:vouched:' .. step.worker) or 0
    if math.max(grace_until, keepalive_until) > now then
      return set_timer(run, step, math.max(grace_until, keepalive_until))
    end
  elseif status == 'queued' and hold_if_blocked(run, step) or step.window and defer_window_timeout(run, step) then
    return
  end
  detach_step(run, step)
  if status == 'running' then
    step.lost, step.fresh = (step.lost or 0) + 1, true
    emit_event(run, step, 'lease_lost')
    -- A worker's crash can be attributed to a step only if that step ran alone.
    if (was_isolated or step.lost >= args.max_lost_leases) and not step.fault then abort_step(run, step, 'lost') end
  elseif status == 'queued' then
    if step.deadline and now >= step.deadline and not step.fault then abort_step(run, step, 'expired') end
  elseif approval_subject then
    emit_event(run, step, 'decided', cjson.encode({ subject = approval_subject, verdict = 'timeout' }))
    add_last_event_to_history(run, step)
  elseif step.need then
    step.closed, step.counted = true, step.have
  end
  enqueue_step(run, step, true)
  mark_dirty(run)
end

-- `timer_name` is a step id, "RUN_ID:0" for an unfinished reconciliation, "children:RUN_ID", or a signal
-- or flow-control subject.
local function handle_timer(timer_name)
  local run, step, is_newer_format = load_step_by_id(timer_name)
  if is_newer_format then
    error({ err = 'it was stored by a newer Synapse, and is left to a worker of that version' })
  end
  tx.timers[timer_name] = false
  if step and step.number == 0 and run.header.walk then
    reconcile_steps(run, run.header.walk)
    end_run_if_no_active_steps(run)
  elseif step and ACTIVE_STEP_STATUSES[step.status] then
    handle_step_timer(run, step)
  elseif string.find(timer_name, '^signal:') then
    expire_oldest_signal(timer_name)
  elseif string.find(timer_name, '^children:') then
    local release_limit = math.max(math.min(work_budget, BATCH_SIZE), 1)
    work_budget = work_budget - release_children(timer_name, release_limit)
  elseif not run then
    handle_flow_control_timer(timer_name)
  end
end

-- A queue is FIFO, so an unclaimed message that was sent before the one at its head must have been taken by a worker.
local function recover_lost_messages(queue)
  local sent_key, max_score = 'synapse:sent:' .. queue, nil
  while work_budget > 0 and not max_score do
    local queue_head = redis.call('LINDEX', queue, -1)
    local score = queue_head and redis.call('ZSCORE', sent_key, parse_message_id(queue_head))
    max_score, work_budget = not queue_head and '+inf' or score and '(' .. score, work_budget - 1
    -- The head is stale: its step was cancelled or moved. Nothing depends on this write, so it need not be planned.
    if not max_score then redis.call('RPOP', queue) end
  end
  for _, message_id in ipairs(
    max_score and redis.call('ZRANGEBYSCORE', sent_key, '-inf', max_score, 'LIMIT', 0, BATCH_SIZE) or {}
  ) do
    local _, step, is_newer_format = load_step_by_id(message_id)
    plan_write('ZREM', sent_key, message_id)
    -- A live worker claims the step within 750 ms, which replaces this timer. Otherwise the timer resends it.
    if is_newer_format or step and step.message == message_id then
      tx.timers[string.match(message_id, '(.+):')] = now + 750
    end
    work_budget = work_budget - 1
  end
  if redis.call('EXISTS', queue, sent_key) == 0 then plan_write('HDEL', 'synapse:queues', queue) end
end

-- A wakeup is lost if a slot's holder dies, or if the woken step never acquires the slot.
local function wake_slot_waiter(name, slot_limit)
  if has_free_slot(name, tonumber(slot_limit)) then wake_first_waiter(name) end
  if redis.call('EXISTS', 'synapse:waiters:' .. name) == 0 then plan_write('HDEL', 'synapse:contended', name) end
end

-- Calls `process_entry(field, value)` for one page of a hash, and stores the cursor for the next sweep.
local function scan_hash_page(hash_name, cursor, process_entry)
  local page = redis.call('HSCAN', 'synapse:' .. hash_name, cursor or 0, 'COUNT', BATCH_SIZE)
  for i = 1, #page[2], 2 do
    local succeeded, error_message = run_in_own_transaction(process_entry, page[2][i], page[2][i + 1])
    if not succeeded then errors[#errors + 1] = page[2][i] .. ': ' .. error_message end
  end
  if page[1] ~= (cursor or '0') then plan_write('HSET', SWEEPER_KEY, hash_name, page[1]) end
end

local function remove_expired_entries()
  local expired_run_ids = redis.call('ZRANGEBYSCORE', 'synapse:expiring', '-inf', now, 'LIMIT', 0, 1000)
  for _, run_id in ipairs(expired_run_ids) do unindex_run(run_id) end
  for _, index in ipairs({ 'expiring', 'runs', 'runs:completed', 'runs:failed', 'runs:cancelled' }) do
    plan_in_batches(plan_write, 'ZREM', 'synapse:' .. index, expired_run_ids)
  end
  plan_write('ZREMRANGEBYSCORE', 'synapse:workers', '-inf', now)
  if redis.call('EXISTS', 'synapse:runs:running') == 0 then plan_write('DEL', 'synapse:backlog') end
  if redis.call('EXISTS', 'synapse:runs', 'synapse:workers') == 0 then plan_write('DEL', 'synapse:latest') end
end

local function upgrade_next_page()
  -- The workers share one scan, so SYNAPSE_RETENTION on any of them applies to all of its remaining pages.
  if args.has_retention then plan_write('HSET', SWEEPER_KEY, 'retention', 1) end
  local has_retention = args.has_retention or redis.call('HEXISTS', SWEEPER_KEY, 'retention') == 1
  local page = redis.call('SCAN', upgrade_cursor or 0, 'COUNT', 2 * BATCH_SIZE)
  for _, key in ipairs(page[2]) do
    local succeeded, error_message = run_in_own_transaction(remove_default_expiry, key, has_retention)
    if not succeeded then errors[#errors + 1] = key .. ': ' .. error_message end
  end
  upgrade_cursor = tostring(page[1]) == '0' and 'done' or page[1]
  plan_write('HSET', SWEEPER_KEY, 'upgrade', upgrade_cursor)
  plan_write('PERSIST', SWEEPER_KEY)
end

local function sample_memory_use()
  if sample and now - string.match(sample, '%d+') < 86400000 then return end
  local new_sample = now_text .. ' ' .. string.match(redis.call('INFO', 'memory'), '\nused_memory:(%d+)')
  plan_write('HSET', SWEEPER_KEY, 'sample', new_sample, 'baseline', sample or new_sample)
end

if upgrade_cursor ~= 'done' then upgrade_next_page() end

for _, timer_name in ipairs(redis.call('ZRANGEBYSCORE', TIMERS_KEY, '-inf', now, 'LIMIT', 0, BATCH_SIZE)) do
  local succeeded, error_message = run_in_own_transaction(handle_timer, timer_name)
  if not succeeded then
    errors[#errors + 1] = 'Run ' .. string.match(timer_name, '[^:]*') .. ': ' .. error_message
    -- The failing timer is postponed, so that it does not starve the others.
    tx.timers[timer_name] = now + 1000
  end
end

-- The maintenance pass runs at most every 400 ms across the fleet, however many workers there are.
if math.abs(now - (last_maintenance_at or 0)) >= 400 then
  plan_write('HSET', SWEEPER_KEY, 'chores', now)
  work_budget = 2000
  scan_hash_page('queues', queues_cursor, recover_lost_messages)
  scan_hash_page('contended', semaphores_cursor, wake_slot_waiter)
  remove_expired_entries()
  if args.supports_info then sample_memory_use() end
end

flush_writes()
if upgrade_cursor ~= 'done' then return { 0, errors } end
local next_timer_at = redis.call('ZRANGE', TIMERS_KEY, 0, 0, 'WITHSCORES')[2]
return { next_timer_at and math.max(next_timer_at - now, 0) or 60000, errors }
