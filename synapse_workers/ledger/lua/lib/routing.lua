-- Starts runs, and delivers a step's output to the steps that follow it.
--
-- A window (a join of several roles) and a fan-out both wait for `need` arrivals, and count them in `have`.
-- prelude.lua documents the other stored fields.
-- uses: flow_control indexes

local function wait_for_arrivals(run, window)
  start_wait(run, window, nil, window.timeout and now + window.timeout)
end

local function close_window(run, window, is_urgent)
  window.closed, window.counted = true, window.have
  detach_step(run, window)
  enqueue_step(run, window, is_urgent)
end

-- An arrival after the window has closed is recorded, but counts only if the window is retried.
local function record_arrival(run, window, source)
  window.have = window.have + 1
  run.fields[window.number .. ':signal:' .. window.have] = source.number
  if window.have == window.need and not window.closed then close_window(run, window) end
end

-- Records `source` as an arrival at the window that `target` names, which the first arrival creates.
local function join_window(run, source, target)
  local window_field = 'window:' .. target.window
  local window_number = read_field(run, window_field)
  local window = window_number and load_step(run, tonumber(window_number))
  if not window then
    window, target.have = add_step(run, target), 0
    run.fields[window_field] = window.number
    wait_for_arrivals(run, window)
  end
  -- Each role counts once.
  local seen_field = window.number .. ':seen:' .. source.role
  if read_field(run, seen_field) then return end
  run.fields[seen_field] = 1
  if window.closed then window.counted = window.counted or window.have end
  record_arrival(run, window, source)
end

-- Starts the steps that follow `source`. ledger/targets.py builds `targets`.
local function start_targets(run, source, targets)
  for _, target in ipairs(targets) do
    if target.window then
      join_window(run, source, target)
    else
      target.source = source.number
      enqueue_step(run, add_step(run, target))
    end
  end
end

-- Creates and returns a run. `new_run` has its id, header, targets and blobs: see build_new_run in ledger/commands.py.
local function start_run(new_run, input_json)
  local header = new_run.header
  header.format, header.created, header.rank = STORAGE_FORMAT, now, get_microseconds()
  header.steps, header.active, header.busy, header.started, header.people, header.events, header.messages =
    0, 0, 0, 0, 0, 0, 0
  local run = cache_run(new_run.id, header)
  if header.once then plan_write('SET', header.once, run.id) end
  plan_write('ZADD', 'synapse:runs', header.rank, run.id)
  index_run(run)
  set_status(run, 'running')
  adjust_definition_refs(header.version, 1)
  emit_event(run, nil, 'run_started')
  run.steps[0], run.fields['0:out'] = { number = 0, role = 'start', status = 'completed' }, input_json
  store_blobs(run, new_run.blobs)
  start_targets(run, run.steps[0], new_run.targets)
  mark_dirty(run)
  return run
end
