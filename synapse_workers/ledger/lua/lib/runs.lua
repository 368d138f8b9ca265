-- A write-back cache of runs. A run is loaded once in a transaction, changed in memory, and written back by the flush
-- hook if mark_dirty() was called. prelude.lua documents the stored fields of runs and steps.
local OPEN_RUN_STATUSES = { running = true, waiting = true }
local ACTIVE_STEP_STATUSES = { queued = true, running = true, waiting = true }

-- Returns the current time in microseconds, as text.
local function get_microseconds()
  return redis_time[1] .. string.format('%06d', redis_time[2])
end

-- `steps` has the steps loaded so far, and `was_busy` their state when loaded. `fields` and `new_events` are
-- pending writes to the run's hash and event log.
local function cache_run(run_id, header)
  local run = {
    id = run_id, key = 'synapse:run:' .. run_id, header = header, steps = {}, was_busy = {}, fields = {},
    new_events = {},
  }
  tx.runs[run_id] = run
  return run
end

-- Returns the run, or nil if it does not exist. Returns nil and true if it is in a newer storage format, in which case
-- the caller must leave it unchanged.
local function load_run(run_id)
  if tx.runs[run_id] then return tx.runs[run_id] end
  local header_json = redis.call('HGET', 'synapse:run:' .. run_id, 'head')
  if not header_json then return nil end
  local header = cjson.decode(header_json)
  if header.format > STORAGE_FORMAT then return nil, true end
  return cache_run(run_id, header)
end

-- Reads a field of the run's hash, including pending writes. Setting one of `run.fields` to false deletes it.
local function read_field(run, field)
  if run.fields[field] ~= nil then return run.fields[field] end
  return redis.call('HGET', run.key, field)
end

-- `blobs` maps digests to large values. See ledger/blobs.py.
local function store_blobs(run, blobs)
  for digest, text in pairs(blobs or {}) do run.fields['blob:' .. digest] = text end
end

-- A busy step needs a worker soon. A step that waits for arrivals, an approval, a signal, a timer or a child does not.
local function is_busy(step)
  local status = step.status
  if status == 'waiting' then return not (step.need or step.person or step.idle) end
  return status == 'queued' or status == 'running'
end

local function load_step(run, step_number)
  if not run.steps[step_number] then
    local step_json = redis.call('HGET', run.key, step_number)
    run.steps[step_number] = step_json and cjson.decode(step_json) or nil
    run.was_busy[step_number] = step_json and is_busy(run.steps[step_number])
  end
  return run.steps[step_number]
end

-- `step_id` starts with "RUN_ID:STEP_NUMBER", so it may also be a message id.
-- Returns the run, the step, and whether the run is in a newer storage format.
local function load_step_by_id(step_id)
  local run_id, step_number = string.match(step_id, '^(%x+):(%d+)')
  if not run_id then return nil end
  local run, is_newer_format = load_run(run_id)
  return run, run and load_step(run, tonumber(step_number)), is_newer_format
end

local function get_step_id(run, step)
  return run.id .. ':' .. step.number
end

local function mark_dirty(run)
  if not run.is_dirty then tx.dirty_runs[#tx.dirty_runs + 1], run.is_dirty = run, true end
end

-- `event_json` is a JSON object with "type" and "data". The time, and the step if there is one, are prepended to it.
local function append_event(run, step, event_json)
  local step_members = step and ('"step":' .. step.number .. ',"role":"' .. step.role .. '",') or ''
  run.new_events[#run.new_events + 1] = '{"time":' .. now_text .. ',' .. step_members .. string.sub(event_json, 2)
  run.header.events = run.header.events + 1
end

local function emit_event(run, step, event_type, data_json)
  append_event(run, step, '{"type":"' .. event_type .. '","data":' .. (data_json or '{}') .. '}')
end

-- Adds the run's last event to those that the step replays when it resumes.
local function add_last_event_to_history(run, step)
  step.history = (step.history or '') .. (run.header.events - 1) .. ' '
end

-- Appends the events from ARGV[first_index] to ARGV[args.last_index], or to the end of ARGV.
local function append_history_events(run, step, first_index)
  for i = first_index, args.last_index or #ARGV do
    append_event(run, step, ARGV[i])
    add_last_event_to_history(run, step)
  end
end

local function set_status(run, status)
  local header = run.header
  if header.status == status then return end
  if header.status then
    plan_write('ZREM', 'synapse:runs:' .. header.status, run.id)
    plan_best_effort('PUBLISH', 'synapse:changed', header.workflow .. ' ' .. run.id .. ' ' .. status)
  end
  plan_write('ZADD', 'synapse:runs:' .. status, header.rank, run.id)
  header.status = status
end

-- Definitions are reference-counted. One is kept while it has open or retained runs, and then until the latest
-- `needed_until`, which is when the last of its runs expires.
local function adjust_definition_refs(version, delta, needed_until)
  local key = 'synapse:definition:' .. version
  if not tx.definition_refs[key] then
    local stored = redis.call('HMGET', key, 'open', 'needed')
    tx.definition_refs[key] = { open_runs = tonumber(stored[1] or 0), needed_until = tonumber(stored[2] or 0) }
  end
  local refs = tx.definition_refs[key]
  refs.open_runs, refs.needed_until = refs.open_runs + delta, math.max(refs.needed_until, needed_until or 0)
end

-- Updates the counters that admission control reads: a busy run reserves `room` bytes, and an idle run is not backlog.
local function update_backlog(header)
  local new_load = header.status == 'running' and header.busy and (header.busy > 0 and 'busy' or 'idle') or nil
  if new_load == header.load then return end
  for sign, kind in pairs({ [-1] = header.load, [1] = new_load }) do
    plan_write(
      'HINCRBY', 'synapse:backlog', kind == 'busy' and 'bytes' or 'idle', sign * (kind == 'busy' and header.room or 1)
    )
  end
  header.load = new_load
end

-- `run.expires_at` sets the expiry of the run's keys: a time, false to remove it, or nil to leave it unchanged.
local function store_run(run)
  local header, updates, deleted_fields = run.header, { 'head', '' }, {}
  for step_number, step in pairs(run.steps) do
    if header.busy then
      header.busy = header.busy + (is_busy(step) and 1 or 0) - (run.was_busy[step_number] and 1 or 0)
    end
    run.fields[step_number] = cjson.encode(step)
  end
  update_backlog(header)
  updates[2] = cjson.encode(header)
  for field, value in pairs(run.fields) do
    if value then
      updates[#updates + 1] = field
      updates[#updates + 1] = value
    else
      deleted_fields[#deleted_fields + 1] = field
    end
  end
  plan_in_batches(plan_write, 'HSET', run.key, updates)
  plan_in_batches(plan_write, 'HDEL', run.key, deleted_fields)
  plan_in_batches(plan_write, 'RPUSH', 'synapse:events:' .. run.id, run.new_events)
  -- The expiry is set last, because a write to a key that has just expired would recreate it.
  if run.expires_at ~= nil then
    for _, key in ipairs({ run.key, 'synapse:events:' .. run.id, header.once }) do
      if run.expires_at then plan_write('PEXPIREAT', key, run.expires_at) else plan_write('PERSIST', key) end
    end
  end
end

flush_hooks[#flush_hooks + 1] = function()
  for _, run in ipairs(tx.dirty_runs) do store_run(run) end
  for key, refs in pairs(tx.definition_refs) do
    plan_write('HSET', key, 'open', refs.open_runs, 'needed', refs.needed_until)
    if refs.open_runs > 0 then plan_write('PERSIST', key) else plan_write('PEXPIREAT', key, refs.needed_until) end
  end
end
