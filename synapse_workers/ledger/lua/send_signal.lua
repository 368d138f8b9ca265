-- Delivers a signal to the step that has waited longest for it. If none waits, it starts a run or buffers the signal.
--
-- args.workflow, args.name, args.key           the signal's workflow, name and correlation key
-- args.request_key, args.deduplication_ms      deduplicate the signal for that long; without a duration, indefinitely. See lib/requests.lua
-- args.buffer_ttl_ms                           how long a buffered signal is kept; absent for no limit
-- args.max_buffered, args.max_keys             limits on the signals in one buffer, and on the number of buffers
-- args.supports_info                           whether Redis can report its memory use
-- args.start   set if the signal can start a run: { new_run, role, subscription }
-- ARGV[2]      the "signal" event
-- ARGV[3]      with args.start: the new run's input
-- ARGV[4]      with args.start: the workflow's definition, after a "definition_missing" rejection
--
-- Returns { "accepted", the id of the run that consumed it, or "" }, or { rejection code, number }. The codes are
-- "buffer_full", "too_many_keys", "key_reused", and those of lib/admission.lua.
-- uses: admission signals requests
local subject = build_subject('signal', args.workflow, args.name, args.key)

-- A step whose deadline has passed no longer receives signals, even if no sweeper has woken it yet.
local function find_first_subscriber(wait_subject)
  local run, step = find_first_waiter(wait_subject)
  if not run or now < step.due then return run, step end
  resume_step(run, step)
  return find_first_subscriber(wait_subject)
end

local function buffer_signal()
  local buffered_count = redis.call('LLEN', 'synapse:mail:' .. subject)
  if buffered_count >= args.max_buffered then return { 'buffer_full', buffered_count } end
  if buffered_count == 0 and redis.call('ZCARD', SIGNAL_BUFFERS_KEY) >= args.max_keys then
    return { 'too_many_keys', args.max_keys }
  end
  if args.supports_info and exceeds_memory_limit(#ARGV[2]) then return { 'memory_full', 0 } end
  local stored = get_microseconds() .. string.format(' +%.0f ', args.buffer_ttl_ms or 0) .. ARGV[2]
  plan_write('RPUSH', 'synapse:mail:' .. subject, stored)
  if buffered_count == 0 then index_signal_buffer(subject, parse_buffered_signal(subject, stored)) end
  return { 'accepted', '' }
end

-- The step has already received a signal of this name. It keeps the first, and the duplicate is only logged.
local function record_duplicate(run, step)
  step.repeats = (step.repeats or 0) + 1
  if step.repeats > args.max_buffered then return { 'buffer_full', args.max_buffered } end
  append_event(run, step, '{"type":"signal_repeated"' .. string.sub(ARGV[2], #'{"type":"signal"' + 1))
  mark_dirty(run)
  return { 'accepted', run.id }
end

-- Starts a run and subscribes its wait step at once, without a worker, so that the next signal finds that step.
local function start_subscribed_run(start)
  local run = start_run(start.new_run, ARGV[3])
  for _, step in ipairs(run.steps) do
    if step.role == start.role then
      detach_step(run, step)
      run.header.started = run.header.started + 1
      step.order, step.started = run.header.started, now
      subscribe_step(run, step, start.subscription)
      return run, step
    end
  end
end

local function route_signal()
  local run, step = find_first_subscriber(subject)
  if not run then
    if not args.start then return buffer_signal() end
    run, step = find_first_subscriber(build_subject('window', args.workflow, args.start.role, args.key))
    if run then return record_duplicate(run, step) end
    local rejection = check_admission(args.start.new_run, 4)
    if rejection then return rejection end
    run, step = start_subscribed_run(args.start)
  end
  deliver_signal(run, step, subject, ARGV[2])
  return { 'accepted', run.id }
end

local stored_result, is_key_reused = read_request_result()
if stored_result then return { is_key_reused and 'key_reused' or 'accepted', stored_result } end
local reply = route_signal()
if reply[1] == 'accepted' then store_request_result(reply[2], args.deduplication_ms) end
return reply
