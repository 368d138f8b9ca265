-- Removes the expiries that storage formats 1 and 2 set by default. The sweeper scans the keyspace once for them.
-- lib/signals.lua ignores the default expiry of a buffered signal when its timer fires.
-- uses: lifecycle signals

-- Format 2 deduplicated a signal without an idempotency key for this long.
local RESEND_DEDUPLICATION_MS = 900000
local default_flags_by_version = {}

-- True if the definition `version` is stored and sets no `retention`.
local function has_default_retention(version)
  if default_flags_by_version[version] == nil then
    local definition_json = redis.call('HGET', 'synapse:definition:' .. version, 'json')
    default_flags_by_version[version] = definition_json and type(cjson.decode(definition_json).retention) ~= 'number'
  end
  return default_flags_by_version[version]
end

local function upgrade_run_retention(run)
  local header = run.header
  if header.retention ~= LEGACY_DEFAULT_TTL_MS or not has_default_retention(header.version) then return end
  local parent = load_parent(run)
  -- The child of an expired parent may have inherited an explicit retention.
  if header.parent and not parent then return end
  header.retention = nil
  if header.ended then
    cancel_expiry(run)
    apply_retention(run, parent)
  end
  mark_dirty(run)
end

-- `key` deduplicates a signal. Its value is the id of the run that received the signal, or "" if it was buffered.
local function upgrade_signal_key(key)
  local ttl_ms, run_id = redis.call('PTTL', key), redis.call('GET', key)
  if ttl_ms <= RESEND_DEDUPLICATION_MS or ttl_ms > LEGACY_DEFAULT_TTL_MS then return end
  local run = run_id ~= '' and load_run(run_id)
  if run_id == '' or run and has_default_retention(run.header.version) then plan_write('PERSIST', key) end
end

-- `has_fleet_retention` is true if SYNAPSE_RETENTION is set, in which case a run's retention was not a default.
local function remove_default_expiry(key, has_fleet_retention)
  local kind, name = string.match(key, '^synapse:(%a+):(.+)')
  if kind == 'state' or kind == 'memory' or kind == 'tick' then return plan_write('PERSIST', key) end
  if has_fleet_retention then return end
  if kind == 'signalled' then return upgrade_signal_key(key) end
  local run = kind == 'run' and load_run(name)
  if run and run.header.format < 3 then upgrade_run_retention(run) end
end
