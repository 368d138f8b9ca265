-- Decides when an ended run expires: after its retention if it has one, but never before its parent.
--
-- KEYS
--   children:ID   set   the ended children that are retained for run ID. Also the timer that releases them
--
-- RUN HEADER FIELDS
--   retained   true for an ended run without an expiry. Like an open run, it holds a reference to its definition
--   retains    true once a child has been retained for this run
-- uses: steps

-- The timer fires 1 ms after the expiry, when the run can no longer be retried.
local function schedule_child_release(run)
  local header = run.header
  if header.retains and header.ended and not header.retained then
    tx.timers['children:' .. run.id] = header.ended + header.retention + 1
  end
end

local function schedule_expiry(run)
  local header = run.header
  header.retention = header.retention or 0
  header.retained, run.expires_at = nil, header.ended + header.retention
  plan_write('ZADD', 'synapse:expiring', run.expires_at, run.id)
  adjust_definition_refs(header.version, -1, run.expires_at)
  schedule_child_release(run)
  mark_dirty(run)
end

-- Sets the expiry of `run`, which has ended, or retains it. `parent` is nil if it has none, or if that has expired.
local function apply_retention(run, parent)
  -- Before storage format 3, a child's retention does not depend on its parent's expiry.
  if run.header.retention and (not parent or run.header.format < 3) then return schedule_expiry(run) end
  run.header.retained = true
  if not parent then return end
  plan_write('SADD', 'synapse:children:' .. parent.id, run.id)
  parent.header.retains = true
  schedule_child_release(parent)
  mark_dirty(parent)
end

-- Reverts apply_retention.
local function cancel_expiry(run)
  local header = run.header
  if not header.retained then
    adjust_definition_refs(header.version, 1)
    plan_write('ZREM', 'synapse:expiring', run.id)
  end
  if header.retains then tx.timers['children:' .. run.id] = false end
  header.retained, run.expires_at = nil, false
end

-- Pins a failed run to `version`. A retained run's reference moves to the new definition.
local function change_version(run, version)
  local header = run.header
  if header.retained then
    adjust_definition_refs(version, 1)
    if header.retention then adjust_definition_refs(header.version, -1, now + header.retention) end
  end
  header.version = version
end

-- Handles the timer "children:ID" of an expired run: lets up to `limit` of its children expire. Returns their count.
local function release_children(timer_name, limit)
  local key = 'synapse:' .. timer_name
  local child_ids = redis.call('SRANDMEMBER', key, limit)
  for _, child_id in ipairs(child_ids) do
    local child = load_run(child_id)
    if child and child.header.retained then schedule_expiry(child) end
  end
  plan_in_batches(plan_write, 'SREM', key, child_ids)
  if #child_ids == limit then tx.timers[timer_name] = now end
  return #child_ids
end
