-- Admission control: decides whether the fleet can accept another run.
-- uses: routing

-- Returns true if `bytes` more would take Redis above 80% of maxmemory.
local function exceeds_memory_limit(bytes)
  local memory_info = redis.call('INFO', 'memory')
  local max_memory = tonumber(string.match(memory_info, '\nmaxmemory:(%d+)'))
  if max_memory == 0 then return false end
  -- Runs grow as they execute, so memory is reserved for those already accepted.
  local reserved_bytes = redis.call('HGET', 'synapse:backlog', 'bytes') or 0
  return string.match(memory_info, '\nused_memory:(%d+)') + bytes + reserved_bytes > 0.8 * max_memory
end

-- Returns nil if `new_run` may start, or else { rejection code, number }. Stores the workflow's definition from
-- ARGV[definition_index] if Redis lacks it. The caller sends that only after a "definition_missing" rejection.
local function check_admission(new_run, definition_index)
  local backlog = redis.call('ZCARD', 'synapse:runs:running') - (redis.call('HGET', 'synapse:backlog', 'idle') or 0)
  if backlog >= new_run.max_backlog then return { 'backlog_full', backlog } end
  if new_run.supports_info and exceeds_memory_limit(new_run.input_bytes) then return { 'memory_full', backlog } end
  local definition_key = 'synapse:definition:' .. new_run.header.version
  if redis.call('HEXISTS', definition_key, 'json') == 0 then
    if not ARGV[definition_index] then return { 'definition_missing', 0 } end
    plan_write('HSET', definition_key, 'json', ARGV[definition_index])
    plan_write('HSET', 'synapse:latest', new_run.header.workflow, ARGV[definition_index])
  end
end
