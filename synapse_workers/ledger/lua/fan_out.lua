-- Starts one step for each item of a list, and makes the running parent step wait for all of them. Fenced.
--
-- A fan-out that ends exceptionally is continued by a retry, or by the next fan-out that its payload reaches. Together
-- they are a series, in which a finished item keeps its output, and an unfinished item keeps its identity.
--
-- args.identity, args.route_state   the parent's identity, and the route state of the items
-- args.series                       the step number of the first fan-out in the series
-- args.item_keys                    identifies each item within the series
-- args.max_bytes                    the limit on the total size of the items' outputs
-- args.flow_controls                optional: each item's { limit, memory }, see lib/flow_control.lua
-- args.blobs                        the large values that the inputs refer to
-- ARGV[2...]                        the items' inputs
--
-- Returns 1, or 0 if the lease is lost.
-- uses: leases
local run, parent = load_leased_step(args.run_id, args.step_number, args.token)
if not run then return find_resent_step() and 1 or 0 end

local function get_item_field(position)
  return args.series .. ':item:' .. args.item_keys[position]
end

-- Returns the latest step of each item in the series, by position, and the total size of the finished ones' outputs.
local function load_previous_items()
  local previous_items, total_bytes = {}, 0
  for position = 1, (args.series ~= parent.number or parent.first_item) and #args.item_keys or 0 do
    local step_number = read_field(run, get_item_field(position))
    local previous = step_number and load_step(run, tonumber(step_number)) or nil
    previous_items[position], total_bytes = previous, total_bytes + (previous and previous.bytes or 0)
  end
  return previous_items, total_bytes
end

local function copy_finished_item(step, previous)
  step.status, step.outcome, step.trail, step.bytes = 'completed', previous.outcome, previous.trail, previous.bytes
  step.started, step.ended, step.child, step.fresh = previous.started, previous.ended, previous.child, nil
  run.fields[step.number .. ':out'] = read_field(run, previous.number .. ':out')
  run.header.active, parent.bytes = run.header.active - 1, parent.bytes + step.bytes
  record_arrival(run, parent, step)
end

-- Continues an item as a retry would.
local function resume_unfinished_item(step, previous)
  step.history = previous.history
  local child = previous.child and load_run(previous.child)
  if child and child.header.status == 'failed' then
    step.child, step.child_failed, child.header.parent.step = child.id, true, step.number
    mark_dirty(child)
  end
  reset_for_retry(run, step)
end

-- ARGV contains no events.
end_lease(run, parent, #ARGV + 1)
local previous_items, previous_bytes = load_previous_items()
parent.need, parent.have, parent.bytes, parent.first_item = #ARGV - 1, 0, 0, run.header.steps + 1
wait_for_arrivals(run, parent)
for position = 1, parent.need do
  local controls, previous = args.flow_controls and args.flow_controls[position] or {}, previous_items[position]
  local step = add_step(run, {
    role = parent.role, queue = parent.queue, pool = parent.pool, expires = parent.expires, parent = parent.number,
    item = position - 1, trail = args.route_state, limit = controls.limit, memory = controls.memory,
  })
  run.fields[step.number .. ':in'] = ARGV[position + 1]
  if run.header.format >= 3 then run.fields[get_item_field(position)] = step.number end
  if previous then step.after, step.first_index = previous.after, previous.first_index or previous.item end
  -- Outputs that are too large together can only be replaced, by running the items again with the same keys.
  if previous and previous.bytes and previous_bytes <= args.max_bytes then
    copy_finished_item(step, previous)
  else
    if previous and not previous.bytes then resume_unfinished_item(step, previous) end
    enqueue_step(run, step)
  end
end
return 1
