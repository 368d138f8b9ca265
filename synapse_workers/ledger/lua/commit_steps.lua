-- Ends a batch of running steps, starts the steps that follow them, and prefetches the worker's next steps.
--
-- args.commits   a list with one entry for each step. Each is fenced separately, and has:
--     first_index, last_index   its range of ARGV: the output, the error as a JSON string, the keyed state or the
--                               conversation exchange (each of these may be ""), and then its pending events
--     outcome, identity, route_state   the step's outcome, its identity, and the route state of its output
--     targets                   the steps to start (ledger/targets.py)
--     completes_run             true if its output is routed to `complete`
--     output_rank               with completes_run: of several such outputs, the one with the lowest rank is the run's
--     is_dead_letter            true if no route handles its outcome, so the run fails
--     roles_to_cancel           the roles whose active steps are cancelled
--     state_name                the keyed state that it has locked
--     max_exchanges             set if it stores an exchange: how many the conversation keeps
--     gathered_bytes, max_bytes    for a fan-out item: the size of its output, and the limit for all the items
--     blobs, model_calls        see store_step_events in lib/leases.lua
-- args.prefetch  optional:
--     queues, max_steps         one message is taken for each entry of `queues`, until `max_steps` are claimed
--     token_prefix              the Nth claimed step gets the fencing token token_prefix .. N
--     worker_name, lease_ms, is_tracing    as for claim_step.lua
--
-- Returns { committed, claim... }. `committed` has a 1 for each step that still had its lease, and a 0 for any other.
-- Each claim is { message id, StepClaim JSON }, or 0 if a resent script can no longer claim that step.
-- uses: leases

local function store_state_or_exchange(step, state_json)
  if args.max_exchanges then
    store_exchange(step, state_json)
    plan_write('LTRIM', 'synapse:memory:' .. step.memory, -args.max_exchanges, -1)
  elseif state_json == '{}' then
    plan_write('DEL', 'synapse:' .. args.state_name)
  elseif state_json ~= '' then
    plan_write('SET', 'synapse:' .. args.state_name, state_json)
  end
end

local function gather_item(run, parent, item)
  item.bytes = args.gathered_bytes
  -- The item was still running when its fan-out failed for its size.
  if parent.fault == 'size' or not parent.need or item.number < (parent.first_item or 0) then return end
  parent.bytes, parent.partial = (parent.bytes or 0) + (item.bytes or 0), parent.partial or not item.bytes or nil
  if parent.bytes <= args.max_bytes then return record_arrival(run, parent, item) end
  -- The fan-out fails at once, because its remaining items would only fill Redis with output that cannot be gathered.
  parent.fault = 'size'
  close_window(run, parent)
  mark_for_cancellation(run, '#' .. parent.number)
  reconcile_steps(run)
end

-- Before storage format 3, the last step to reach `complete` provides the output.
local function select_output(header, step)
  if header.format >= 3 and header.output_rank and header.output_rank <= args.output_rank then return end
  header.output, header.output_rank = step.number, args.output_rank
end

local function commit_step(run, step)
  local header, output_json, error_json = run.header, ARGV[args.first_index], ARGV[args.first_index + 1]
  end_lease(run, step, args.first_index + 3)
  step.status, step.outcome, step.ended, step.took =
    error_json == '' and 'completed' or 'failed', args.outcome, now, nil
  if output_json ~= '' then run.fields[step.number .. ':out'] = output_json end
  if error_json ~= '' then run.fields[step.number .. ':error'] = error_json end
  emit_event(run, step, 'step_' .. step.status, '{"outcome":' .. cjson.encode(args.outcome) .. '}')
  adjust_outcome_count(run, args.outcome, 1)
  store_state_or_exchange(step, ARGV[args.first_index + 2])

  if args.is_dead_letter then
    -- A dead letter still counts in `header.active`, so that a retry can resume it.
    step.dead = true
    if OPEN_RUN_STATUSES[header.status] then
      end_run(run, 'failed', error_json)
      reconcile_steps(run)
    end
    return
  end
  header.active, step.trail = header.active - 1, args.route_state
  -- An unfinished item keeps its history, from which a later fan-out resumes it.
  if not step.parent or args.gathered_bytes then step.history = nil end
  if args.roles_to_cancel then
    for _, role in ipairs(args.roles_to_cancel) do mark_for_cancellation(run, role) end
    reconcile_steps(run)
  end
  if step.parent then gather_item(run, load_step(run, step.parent), step) end
  start_targets(run, step, args.targets)
  if args.completes_run then select_output(header, step) end
  end_run_if_no_active_steps(run)
end

local commits, prefetch, committed = args.commits, args.prefetch, {}
local reply, first_step, is_resent = { committed }, nil, false
for i = 1, #commits do
  -- The library functions read the current step's arguments from `args`.
  args = commits[i]
  local run, step = load_leased_step(args.run_id, args.step_number, args.token)
  if run then
    commit_step(run, step)
  else
    step = find_resent_step()
    is_resent = is_resent or step
  end
  committed[i], first_step = step and 1 or 0, first_step or step
end
if not (prefetch and first_step) then return reply end

local function claim_prefetched(message_id, queue)
  prefetch.token = prefetch.token_prefix .. #reply
  local claim_json = claim_step(message_id, queue, prefetch)
  return claim_json and claim_json ~= 'newer_format' and { message_id, claim_json }
end

-- `first_step.took` lists the prefetched messages, so that a resent script returns the same claims.
if is_resent then
  for message_id, queue in string.gmatch(first_step.took or '', '(%S+) ([^\n]+)') do
    reply[#reply + 1] = claim_prefetched(message_id, queue) or 0
  end
  return reply
end

-- Returns the id of the next message in `queue`, or nil. A message that this commit sends bypasses the queue if no
-- other would be ahead of it. Pops are only planned, so `pop_counts` offsets the reads, which `queue_heads` caches.
local pop_counts, queue_heads = {}, {}
local function take_next_message(queue)
  local queue_head = queue_heads[queue]
  if queue_head == nil then queue_head = redis.pcall('LINDEX', queue, -1 - (pop_counts[queue] or 0)) end
  queue_heads[queue] = queue_head
  for _, entry in ipairs(tx.outbox) do
    if entry.step.message == entry.id and entry.step.queue == queue and (entry.is_urgent or not queue_head) then
      return entry.id
    end
  end
  if type(queue_head) ~= 'string' then return nil end
  pop_counts[queue], queue_heads[queue] = (pop_counts[queue] or 0) + 1, nil
  plan_write('RPOP', queue)
  return parse_message_id(queue_head)
end

for _, queue in ipairs(prefetch.queues) do
  local message_id = take_next_message(queue)
  local claim = message_id and claim_prefetched(message_id, queue)
  if claim then
    reply[#reply + 1], first_step.took = claim, (first_step.took or '') .. message_id .. ' ' .. queue .. '\n'
    if #reply > prefetch.max_steps then break end
  end
end
return reply
