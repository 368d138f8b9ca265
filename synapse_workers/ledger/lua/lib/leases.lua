-- Leases on steps, with their fencing tokens, and the semaphore slots that last as long as a lease.
-- prelude.lua documents the stored fields of runs and steps.
-- uses: lifecycle

-- The fencing check. Returns the run and the step only if the step is still leased to `token`.
local function load_leased_step(run_id, step_number, token)
  local run = load_run(run_id)
  local step = run and load_step(run, step_number)
  if step and step.status == 'running' and step.token == token and not is_cancellation_pending(run, step) then
    return run, step
  end
end

-- Returns the step if args.token has already ended its lease, which means that the reply was lost and the caller
-- has resent the script.
local function find_resent_step()
  local run = load_run(args.run_id)
  local step = run and load_step(run, args.step_number)
  return step and step.left == args.token and step
end

-- `holder` is "RUN_ID:STEP_NUMBER:TOKEN:CALL_INDEX".
local function release_slot(name, holder)
  if redis.call('SISMEMBER', 'synapse:slots:' .. name, holder) == 0 then return end
  plan_write('SREM', 'synapse:slots:' .. name, holder)
  wake_first_waiter(name)
end

-- If the semaphore is full, this first removes the holders whose lease has ended. So the slots of a dead worker need
-- no separate cleanup.
local function has_free_slot(name, slot_limit)
  local slots_key = 'synapse:slots:' .. name
  local holder_count = redis.call('SCARD', slots_key)
  for _, holder in ipairs(holder_count >= slot_limit and redis.call('SMEMBERS', slots_key) or {}) do
    local run_id, step_number, token = string.match(holder, '([^:]+):(%d+):([^:]+)')
    -- The second result of load_run is true for a run in a newer format, which keeps its slot.
    if not load_leased_step(run_id, tonumber(step_number), token) and not select(2, load_run(run_id)) then
      plan_write('SREM', slots_key, holder)
      holder_count = holder_count - 1
    end
  end
  return holder_count < slot_limit
end

-- Stores the events ARGV[first_index...] with their args.blobs, and adds args.model_calls to the run's usage.
local function store_step_events(run, step, first_index)
  store_blobs(run, args.blobs)
  append_history_events(run, step, first_index)
  for _, model_call in ipairs(args.model_calls or {}) do
    run.header.usage = run.header.usage or {}
    local totals = run.header.usage[model_call.model] or {}
    for name, amount in pairs(model_call.amounts) do totals[name] = (totals[name] or 0) + amount end
    run.header.usage[model_call.model] = totals
  end
end

-- Appends `exchange_json` to the step's conversation, or replaces the last exchange if that has the same "id".
local function store_exchange(step, exchange_json)
  local conversation_key, id_prefix = 'synapse:memory:' .. step.memory, string.match(exchange_json, '^{"id":"[^"]*"')
  local last_exchange = redis.call('LINDEX', conversation_key, -1)
  if id_prefix and last_exchange and string.sub(last_exchange, 1, #id_prefix) == id_prefix then
    plan_write('RPOP', conversation_key)
  end
  plan_write('RPUSH', conversation_key, exchange_json)
end

-- Ends the lease of args.token, stores the events ARGV[first_index...], and unlocks the keyed state args.state_name.
local function end_lease(run, step, first_index)
  detach_step(run, step)
  store_step_events(run, step, first_index)
  step.left = args.token
  if args.state_name then release_slot(args.state_name, get_step_id(run, step) .. ':' .. args.token .. ':0') end
  mark_dirty(run)
end

-- A script returns about this much of a step's history or arrivals at most. The caller requests further pages.
local PAGE_BYTES, PAGE_ITEMS = 1000000, 500

-- Returns a JSON list of [step, output] for the steps that have arrived at a window or a fan-out, starting at the
-- 1-based position `first_position`. The list is empty for a step that must fail without running.
local function read_arrivals(run, step, first_position)
  local page, bytes = {}, 0
  for position = first_position,
    step.fault and 0 or math.min(step.counted or step.have or 0, first_position + PAGE_ITEMS - 1)
  do
    local source_number = tonumber(read_field(run, step.number .. ':signal:' .. position))
    local source_json = run.steps[source_number] and cjson.encode(run.steps[source_number])
      or read_field(run, source_number)
    page[#page + 1] = '[' .. source_json .. ',' .. read_field(run, source_number .. ':out') .. ']'
    bytes = bytes + #page[#page]
    if bytes > PAGE_BYTES then break end
  end
  return '[' .. table.concat(page, ',') .. ']'
end

-- Leases a queued step to `holder` (worker_name, token, lease_ms, is_tracing), and returns the JSON of a StepClaim
-- (ledger/records.py). Returns "newer_format" for a run that this version cannot read, and nil if the step is not in
-- `queue`, as for a duplicate message.
local function claim_step(message_id, queue, holder)
  local run, step, is_newer_format = load_step_by_id(message_id)
  if not step or step.queue ~= queue then return is_newer_format and 'newer_format' or nil end

  -- The token already matches if the reply to this claim was lost and the caller has resent it.
  if step.token ~= holder.token then
    if run.header.walk and step.status == 'queued' then
      reconcile_step(run, step)
      mark_dirty(run)
    end
    if step.status ~= 'queued' or hold_if_blocked(run, step) then return nil end
    detach_step(run, step)
    if step.deadline and now > step.deadline then step.fault = step.fault or 'expired' end
    step.status, step.token, step.worker, step.deadline = 'running', holder.token, holder.worker_name, nil
    if holder.is_tracing then run.header.traced = true end
    if not step.order then
      run.header.started = run.header.started + 1
      step.order, step.started = run.header.started, now
    end
    if step.fresh and not step.fault then
      step.attempts, step.fresh = step.attempts + 1, nil
      emit_event(run, step, 'step_started', cjson.encode({ attempt = step.attempts, worker = holder.worker_name }))
    end
    set_timer(run, step, now + holder.lease_ms)
    mark_dirty(run)
  end

  -- `history` can be long, so the claim has only its length. The worker pages through it with read_history.lua.
  local header, history = run.header, step.history
  step.history = nil
  local step_json = cjson.encode(step)
  step.history = history
  -- run_id must come first: ledger/lease.py reads it before it decodes the JSON.
  return '{"run_id":"' .. run.id .. '","workflow":"' .. header.workflow .. '","version":"' .. header.version
    .. '","folder":' .. cjson.encode(header.folder or '') .. ',"now":' .. now_text .. ',"step":' .. step_json
    .. ',"format":' .. header.format
    .. (header.scope and ',"scope":"' .. header.scope .. '"' or '')
    .. (header.trace and ',"trace":"' .. header.trace .. '"' or '')
    .. (header.retried and ',"retried":' .. header.retried or '')
    .. (header.parent and ',"parent":' .. cjson.encode(header.parent) or '')
    .. ',"past":' .. #(history or '') .. ',"arrivals":' .. read_arrivals(run, step, 1)
    .. ',"input":' .. (read_field(run, step.source and step.source .. ':out' or step.number .. ':in') or '{}') .. '}'
end
