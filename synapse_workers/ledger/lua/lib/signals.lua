-- Waits for signals or for a time, and buffers the signals that arrive before a step subscribes to them.
--
-- KEYS
--   mail:SUBJECT      list    buffered signals, oldest first, each as "SENT_AT_MICROSECONDS +TTL EVENT_JSON".
--                             A TTL of 0 means no expiry. Format 2 stored the expiry time, without the "+"
--   mailboxes         zset    the subjects that have buffered signals, by the time of the oldest
--   expired:signals   hash    workflow -> the `count` of its expired signals, and the last one's name and time
--   expired:subjects  zset    SHA-1 digests of the subjects of the latest expired signals, by the time of the expiry
--   signalled:TOKEN   string  format 2's record of an accepted signal. See lib/requests.lua
--
-- WAIT SUBJECTS
--   signal:WORKFLOW:NAME:KEY   one signal. Also the name of the timer that expires its oldest buffered signal
--   window:WORKFLOW:ROLE:KEY   marks that a role with `starts` already has a run that is subscribed for KEY
--
-- STEP FIELDS
--   listens   its subscription: the `signals`, the `key`, and how many signals are `left` to receive
--   repeats   the number of duplicate signals that it has received
-- uses: steps
local SIGNAL_BUFFERS_KEY = 'synapse:mailboxes'
local EXPIRED_SIGNALS_KEY, EXPIRED_SUBJECTS_KEY = 'synapse:expired:signals', 'synapse:expired:subjects'
local MAX_EXPIRED_SUBJECTS = 10000
-- In formats 1 and 2, the default of both `keep` and the retention.
local LEGACY_DEFAULT_TTL_MS = 7 * 86400000

local function build_subject(kind, workflow, name, key)
  return kind .. ':' .. workflow .. ':' .. name .. ':' .. key
end

local function parse_buffered_signal(subject, stored)
  local sent_at_us, sign, number, event_offset = string.match(stored, '^(%d+) (%+?)(%d+) ()')
  local sent_at, ttl_ms = math.floor(sent_at_us / 1000), tonumber(number)
  if sign == '' then ttl_ms = ttl_ms - sent_at end
  return {
    subject = subject, sent_at_us = tonumber(sent_at_us), expires_at = ttl_ms > 0 and sent_at + ttl_ms,
    event_json = string.sub(stored, event_offset), may_have_default_ttl = sign == '' and ttl_ms == LEGACY_DEFAULT_TTL_MS,
  }
end

local function read_buffered_signal(subject, index)
  local stored = redis.call('LINDEX', 'synapse:mail:' .. subject, index)
  return stored and parse_buffered_signal(subject, stored) or nil
end

-- Updates a buffer's index entry and expiry timer. `oldest` is nil if the buffer is now empty.
local function index_signal_buffer(subject, oldest)
  if oldest then
    plan_write('ZADD', SIGNAL_BUFFERS_KEY, math.floor(oldest.sent_at_us / 1000), subject)
  else
    plan_write('ZREM', SIGNAL_BUFFERS_KEY, subject)
  end
  tx.timers[subject] = oldest and oldest.expires_at or false
end

local function drop_oldest_signal(subject)
  plan_write('LPOP', 'synapse:mail:' .. subject)
  index_signal_buffer(subject, read_buffered_signal(subject, 1))
end

-- True if the latest version of `workflow` is known, and sets no `keep` for the signal `name`.
local function has_default_keep(workflow, name)
  local definition_json = redis.call('HGET', 'synapse:latest', string.match(workflow, '[^/]*$'))
  if not definition_json then return false end
  for _, role in pairs(cjson.decode(definition_json).roles) do
    local wait = type(role.wait) == 'table' and role.wait or {}
    if type(wait.keep) == 'number' and type(wait.signals) == 'table' and wait.signals[name] then return false end
  end
  return true
end

-- Stores neither the signal's data nor its key, which `keep` is meant to delete.
local function record_signal_expiry(subject, workflow, name)
  local count = cjson.decode(redis.call('HGET', EXPIRED_SIGNALS_KEY, workflow) or '{"count":0}').count + 1
  local record = { count = count, last_name = name, last_expired = now / 1000 }
  plan_write('HSET', EXPIRED_SIGNALS_KEY, workflow, cjson.encode(record))
  plan_write('ZADD', EXPIRED_SUBJECTS_KEY, now, redis.sha1hex(subject))
  plan_write('ZREMRANGEBYRANK', EXPIRED_SUBJECTS_KEY, 0, -MAX_EXPIRED_SUBJECTS - 1)
end

-- Handles a buffer's timer. A signal whose key is the id of an open or retryable run is kept, and is checked again
-- when its age has doubled.
local function expire_oldest_signal(subject)
  local signal = read_buffered_signal(subject, 0)
  if not signal then return index_signal_buffer(subject, nil) end
  local workflow, name, key = string.match(subject, '^signal:([^:]*):([^:]*):(.*)')
  if not signal.expires_at or signal.may_have_default_ttl and has_default_keep(workflow, name) then return end
  local run = load_run(key)
  if run and (OPEN_RUN_STATUSES[run.header.status] or run.header.status == 'failed') then
    tx.timers[subject] = 2 * now - math.floor(signal.sent_at_us / 1000)
  else
    drop_oldest_signal(subject)
    record_signal_expiry(subject, workflow, name)
  end
end

-- Adds a signal to the history of a subscribed step, and resumes the step if it needs no other.
local function deliver_signal(run, step, subject, event_json)
  append_event(run, step, event_json)
  add_last_event_to_history(run, step)
  remove_waiter(subject, get_step_id(run, step))
  for i = #step.subjects, 1, -1 do
    if step.subjects[i] == subject then table.remove(step.subjects, i) end
  end
  step.listens.left = step.listens.left - 1
  if step.listens.left == 0 then resume_step(run, step) else mark_dirty(run) end
end

-- Makes a step wait, and delivers any buffered signals to it. A wait role builds `subscription`:
--   signals, missing, key   all its signal names, those not yet received, and the correlation key
--   any, starts             whether one signal is enough, and whether a signal can start a run
--   due or timeout          the deadline. It is set only once, so resuming the step does not extend it
--   reason                  a description of the wait
local function subscribe_step(run, step, subscription)
  if not step.due then
    step.due = subscription.due or now + subscription.timeout
    emit_event(run, step, 'waiting', cjson.encode({ ['for'] = subscription.reason, deadline = step.due / 1000 }))
  end
  local subjects, buffered_signals, reason = {}, {}, subscription.reason
  for i, name in ipairs(subscription.missing) do
    subjects[i] = build_subject('signal', get_scoped_name(run), name, subscription.key)
    local signal = read_buffered_signal(subjects[i], 0)
    if signal and math.floor(signal.sent_at_us / 1000) < step.due then
      buffered_signals[#buffered_signals + 1] = signal
    elseif redis.call('ZSCORE', EXPIRED_SUBJECTS_KEY, redis.sha1hex(subjects[i])) then
      reason = reason .. ' (an earlier "' .. name .. '" signal with this key expired after `keep`)'
    end
  end
  step.listens = { signals = subscription.signals, key = subscription.key, left = subscription.any and 1 or #subjects }
  if subscription.starts then
    subjects[#subjects + 1] = build_subject('window', get_scoped_name(run), step.role, subscription.key)
  end
  start_wait(run, step, subjects[1] and subjects, step.due, get_microseconds())
  step.waiting_for, step.idle = reason, true

  table.sort(buffered_signals, function(left, right) return left.sent_at_us < right.sent_at_us end)
  for _, signal in ipairs(buffered_signals) do
    if not step.listens then break end
    drop_oldest_signal(signal.subject)
    deliver_signal(run, step, signal.subject, signal.event_json)
  end
  if step.listens and now >= step.due then
    emit_event(run, step, 'time_up')
    add_last_event_to_history(run, step)
    resume_step(run, step)
  end
end
