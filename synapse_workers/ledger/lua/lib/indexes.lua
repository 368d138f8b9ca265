-- Maintains the secondary indexes that ledger/search.py reads.
--
-- KEYS
--   index:KIND:VALUE   zset    run ids by creation time. KIND is "workflow", "label" (by the label's value), "outcome"
--                              or "key" (by the digest of the idempotency key)
--   ids                zset    "ID WORKFLOW" of every indexed run, in lexicographic order
--   terms              hash    ID -> a JSON list of its other "KIND:VALUE" terms. The run's header has already expired
--                              when its index entries are removed
--
-- The run header's `outcomes` maps each outcome to the number of steps that ended with it.
-- uses: runs

-- These bound the header, which every step reads, since a model can invent outcomes.
local MAX_OUTCOMES, MAX_OUTCOME_LENGTH = 32, 200

-- The outcome "done" is not indexed: nearly every run has it, so its index would be costly and unselective.
local function get_index_terms(header)
  local terms = {}
  if header.once then terms[1] = 'key:' .. string.match(header.once, '%x+$') end
  for _, value in pairs(header.labels or {}) do terms[#terms + 1] = 'label:' .. value end
  for outcome in pairs(header.outcomes or {}) do
    if outcome ~= 'done' then terms[#terms + 1] = 'outcome:' .. outcome end
  end
  return terms
end

local function index_run(run)
  local header, terms = run.header, get_index_terms(run.header)
  plan_write('ZADD', 'synapse:ids', 0, run.id .. ' ' .. header.workflow)
  plan_write('ZADD', 'synapse:index:workflow:' .. header.workflow, header.rank, run.id)
  for _, term in ipairs(terms) do plan_write('ZADD', 'synapse:index:' .. term, header.rank, run.id) end
  if #terms > 0 then plan_write('HSET', 'synapse:terms', run.id, cjson.encode(terms)) end
end

-- `delta` is 1 when a step ends with `outcome`, and -1 when a retry reverts that.
local function adjust_outcome_count(run, outcome, delta)
  local outcomes, distinct_count = run.header.outcomes or {}, 0
  local old_count = outcomes[outcome]
  if not old_count then
    for _ in pairs(outcomes) do distinct_count = distinct_count + 1 end
    if delta < 0 or distinct_count == MAX_OUTCOMES or #outcome > MAX_OUTCOME_LENGTH then return end
  end
  local new_count = (old_count or 0) + delta
  outcomes[outcome] = new_count > 0 and new_count or nil
  run.header.outcomes = next(outcomes) and outcomes or nil
  if outcome == 'done' or (old_count and new_count > 0) then return end
  local index_key = 'synapse:index:outcome:' .. outcome
  if old_count then return plan_write('ZREM', index_key, run.id) end
  plan_write('ZADD', index_key, run.header.rank, run.id)
  plan_write('HSET', 'synapse:terms', run.id, cjson.encode(get_index_terms(run.header)))
end

-- Returns the run's "ID WORKFLOW" entry, or nil if it is not indexed.
local function find_id_entry(run_id)
  return redis.call('ZRANGEBYLEX', 'synapse:ids', '[' .. run_id, '(' .. run_id .. '~')[1]
end

local function unindex_run(run_id)
  local entry, terms = find_id_entry(run_id), redis.call('HGET', 'synapse:terms', run_id)
  if entry then
    plan_write('ZREM', 'synapse:ids', entry)
    plan_write('ZREM', 'synapse:index:workflow:' .. string.sub(entry, #run_id + 2), run_id)
  end
  if not terms then return end
  for _, term in ipairs(cjson.decode(terms)) do plan_write('ZREM', 'synapse:index:' .. term, run_id) end
  plan_write('HDEL', 'synapse:terms', run_id)
end
