-- Repairs the search indexes, one page at a time. The "add" phase indexes runs that a release without indexes stored.
-- The "drop" phase then removes the entries of runs that such a release deleted.
--
-- args.cursor   the result of the previous call; absent in the first call
--
-- Returns the next cursor, { phase, range bound }, or nil when the indexes are complete.
-- uses: indexes
local PAGE_SIZE, MAX_STEPS_PER_PAGE = 200, 2000

-- Returns the number of steps that it read.
local function index_stored_run(run_id)
  local run = load_run(run_id)
  -- An expired run gets a placeholder, so that "ids" and "runs" have equal sizes until the sweeper removes it.
  if not run then return plan_write('ZADD', 'synapse:ids', 0, run_id .. ' ') or 0 end
  run.header.outcomes = nil
  for step_number = 1, run.header.steps do
    local outcome = cjson.decode(read_field(run, step_number)).outcome
    if outcome then adjust_outcome_count(run, outcome, 1) end
  end
  index_run(run)
  mark_dirty(run)
  return run.header.steps
end

local function add_missing_entries(max_score)
  local page, step_count =
    redis.call('ZREVRANGEBYSCORE', 'synapse:runs', max_score, '-inf', 'WITHSCORES', 'LIMIT', 0, PAGE_SIZE), 0
  for i = 1, #page, 2 do
    if not find_id_entry(page[i]) then step_count = step_count + index_stored_run(page[i]) end
    if step_count > MAX_STEPS_PER_PAGE or i + 1 == #page then return { 'add', '(' .. page[i + 1] } end
  end
  return { 'drop', '-' }
end

local function drop_stale_entries(min_entry)
  local page = redis.call('ZRANGEBYLEX', 'synapse:ids', min_entry, '+', 'LIMIT', 0, PAGE_SIZE)
  for _, entry in ipairs(page) do
    local run_id = string.match(entry, '%x+')
    if not redis.call('ZSCORE', 'synapse:runs', run_id) then unindex_run(run_id) end
  end
  return page[PAGE_SIZE] and { 'drop', '(' .. page[PAGE_SIZE] }
end

if args.cursor then return (args.cursor[1] == 'add' and add_missing_entries or drop_stale_entries)(args.cursor[2]) end
return redis.call('ZCARD', 'synapse:ids') ~= redis.call('ZCARD', 'synapse:runs') and add_missing_entries('+inf')
