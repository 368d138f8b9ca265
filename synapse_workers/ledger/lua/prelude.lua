-- The ledger's data model, and the write buffer that makes each script all-or-nothing.
--
-- ledger/scripts.py prepends this file to every script, followed by the files of lib/ that the script's "uses:" line
-- names. It also defines STORAGE_FORMAT and build_celery_message(task, queue, id), and calls flush_writes() last.
--
-- CALLING CONVENTION
--   ARGV[1] is a JSON object, decoded into `args`. Times and durations are in milliseconds. Payloads and events are
--   passed in ARGV[2...] and are never decoded, because cjson rounds numbers and confuses [] with {}.
--   A "fenced" script also takes args.run_id, args.step_number and args.token, the fencing token of the step's lease.
--
-- KEYS, all prefixed with "synapse:" except the Celery queues
--   run:ID             hash    one run, in these fields:
--       head                     the run header, as JSON (see below)
--       N                        step number N, as JSON (see below). Step 0 is the start: its output is the run's input
--       N:in, N:out, N:error     the step's input, output and error; "error" is the run's error
--       N:signal:K               the number of the Kth step that arrived at window or fan-out N
--       N:item:KEY               the latest step of an item in the series of fan-outs that began at N (fan_out.lua)
--       N:seen:ROLE              set once a step of ROLE has arrived at window N
--       window:NAME              the step number of a window
--       request:TOKEN            the fingerprint of a client request that was applied
--       fingerprint              the fingerprint of its input, if it has an idempotency key
--       starts:AT                how often the work at location AT has started, for a guarantee's at_most
--       N:started:CALL:AT        set once that call of step N has been counted in starts:AT
--       N:question               the pending approval question of step N
--       deciders                 user -> the assignee for whom they decided, in this run or any descendant
--       blob:DIGEST              a large value that payloads and events refer to (ledger/blobs.py)
--   events:ID          list    the run's event log
--   runs, runs:STATUS  zset    run ids by creation time
--   expiring           zset    ids of ended runs by the time at which their keys expire
--   children:*                        see lib/retention.lua
--   index:*, ids, terms               see lib/indexes.lua
--   paused, limit:*, turn:*, held     see lib/flow_control.lua
--   mail:*, mailboxes, signalled:*    see lib/signals.lua
--   ended              list    "ID HEADER" of traced runs whose root span has not been exported yet
--   latest             hash    workflow name -> its latest definition
--   request:NAME       string  the result of a pause, a resume, a signal or a conversation's deletion (lib/requests.lua)
--   backlog            hash    "bytes" reserved for busy runs, and the number of running runs that are "idle"
--   timers             zset    "ID:N" by the time at which a lease, wait or deadline ends. "ID:0" continues a
--                              reconciliation (lib/lifecycle.lua)
--   queues             hash    queue -> pool, for queues that contain steps
--   sent:QUEUE         zset    ids of unclaimed messages, by the time at which they were sent
--   definition:HASH    hash    a workflow version: its "json", its number of "open" or retained runs, and until when
--                              it is "needed"
--   waiters:SUBJECT    zset    "ID:N" of the steps that wait on a subject, by the time at which they started
--   slots:NAME         set     the holders of a semaphore, which limits a model's concurrency or locks keyed state
--   contended          hash    semaphore name -> its slot limit, while steps wait for a slot
--   pace:NAME          hash    a model's rate limiter: when the next call is "free", and the last time "booked"
--   state:NAME         string  a role's keyed state
--   memory:NAME        list    a conversation's exchanges
--   live:ID            hash    N -> the text that running step N's model has streamed so far
--   once:NAME          string  the id of the run that an idempotency key started
--   projects:WORKFLOW  hash    scope -> an embedded project's directory and version (ledger/projects.py)
--   hosts:WORKFLOW     hash    host -> the input of its scheduled runs
--   shared:WORKFLOW    string  input that is added to every host's
--   tick:NAME          string  when a schedule fires next
--   ticks              hash    workflow -> when its schedule last fired
--   missed             hash    workflow -> the ticks that started no run (advance_schedule.lua)
--   workers            zset    worker descriptions, by the time at which they expire
--   reported:WORKER    string  the token of the worker's last report
--   vouched:WORKER     string  exists while a watchdog keeps the leases of a blocked worker alive
--   sweeps             hash    state that all sweepers share (sweep.lua)
--   metrics            hash    counters
--   users              hash    name -> an API user, with the hash of their token
--
-- RUN HEADER FIELDS
--   format, workflow, version    the storage format, and the workflow's name and version. A retry may change `version`
--   folder                  in embedded mode, the directory of the workflow file
--   scope                   in embedded mode, the prefix that separates its project's keys (ledger/projects.py)
--   retention               how long the run is kept after it ends; absent for no limit
--   retained, retains       see lib/retention.lua
--   once                    the "once:NAME" key, if the run has an idempotency key
--   labels, trace           its labels, and the caller's W3C traceparent
--   status                  running <-> waiting (for an approval) -> completed, cancelled or failed; failed -> running
--   created, ended, retried    timestamps
--   rank                    the sort key: the creation time in microseconds, as text
--   steps, started          the number of steps created, and of steps started
--   events, messages, shown    the number of events, of messages sent, and of writes to live:ID
--   active, busy, people    the number of steps that have not ended; that need a worker soon; that await an approval
--   room, load              the bytes reserved for the run, and whether the backlog counts it as "busy" or "idle"
--   output                  the number of the step whose output is the run's
--   output_rank             that step's rank among those that have reached `complete`. The lowest is the output
--   halted                  true while a child run is "failed" only because its parent has failed
--   traced                  true once a worker that exports traces has claimed one of its steps
--   parent                  for a child run: the run_id, workflow and step that started it, the `root` run's id, and
--                           `above`, the visits to each role in its ancestors
--   usage                   model -> calls, input_tokens, output_tokens and cost
--   outcomes                see lib/indexes.lua
--   gated, pause, holds, released    see lib/flow_control.lua
--   repeat_approvals        the number of pending approvals to repeat, in this run and its descendants
--   walk, moot              see lib/lifecycle.lua
--
-- STEP FIELDS
--   number, role, queue, pool    set by the router. A step may move to another pool's queue
--   trail                   the route state that travels with the payload, as JSON text
--   after                   the identity of the step that created it, from which ledger/records.py derives its own
--   source                  the number of the step whose output is its input
--   parent, item            instead of `source` in a fan-out item: the fan-out step's number, and the item's index
--   order                   its position among the run's steps, by start time
--   started, ended, outcome
--   attempts, failures      the number of attempts started, and failed
--   lost, strangers         the number of leases lost, and of workers that rejected its workflow version
--   fresh                   true if its next claim starts a new attempt
--   history                 the indexes in events:ID of the events that it replays, each followed by a space
--   due                     the deadline of its approval question, or of its wait for a signal or a timer
--   child, child_failed     the id of the last child run that it started, and whether a retry must reopen that run
--   fault                   why it must fail without running: "lost", "expired" or "size"
--   home                    "QUEUE POOL" from before it was moved to the control queue to fail
--   dead                    true for a dead letter: it failed the run, and a retry resumes it
--   left, took              the token that last ended its lease, and the messages which that commit prefetched
--   limit, place, held, memory, speaking, deferrable    see lib/flow_control.lua
--   while queued:   message, the message id; expires, the queue timeout; deadline, by which a worker must claim it
--   while running:  token and worker, of its lease; batch, the id of the last events appended; turn, its last
--                   rate-limiter reservation; alone, if it is its worker's only step; live, if it has text in live:ID
--   while waiting:  waiting_for, a description; subjects, what can wake it; person and asked, the subject and the id
--                   of its approval question; idle, if it waits for a signal, a timer or a child run;
--                   repeat_approval, if that question is an approval to repeat;
--                   listens and repeats, see lib/signals.lua
--   in a window or a fan-out:  window, its name; timeout; need and have, the expected and actual number of arrivals;
--                   closed; counted, the number of arrivals when it closed; bytes, the size of the gathered outputs
--   in a fan-out:   first_item, the number of its first item; partial, true if an item has ended unfinished
--   in an item:     bytes, the size of its output once it has finished;
--                   first_index, its index in the fan-out that first started it, on which its identity depends
--
-- STEP TRANSITIONS
--   (new)     -> queued, or waiting if it is a window          submit_run, commit_steps, fan_out
--   queued    -> running                                       claim_step, commit_steps
--   running   -> completed or failed                           commit_steps
--   running   -> waiting, or queued in another pool            suspend_step, fan_out
--   running   -> queued                                        sweep, when its lease expires
--   waiting   -> queued                                        the script that wakes it, or sweep at its deadline
--   queued    -> waiting                                       a pause or a limit
--   queued, waiting -> halted                                  the run fails
--   halted, dead letter -> queued or waiting                   retry_run
--   any but ended -> cancelled                                 cancel_run, or a window that no longer needs it

local args = cjson.decode(ARGV[1])

-- All times come from Redis's clock, because the workers' clocks drift apart.
local redis_time = redis.call('TIME')
local now = redis_time[1] * 1000 + math.floor(redis_time[2] / 1000)
local now_text = string.format('%d', now)

-- At maxmemory, Redis lets a script write only if the script has already written. GETEX changes nothing here but
-- counts as a write, so accepted runs can still finish. submit_run.lua rejects new runs well below the limit.
local pauses = redis.call('GETEX', 'synapse:paused')
pauses = pauses and cjson.decode(pauses)

-- Redis does not roll a script back. Scripts therefore only read and plan, and flush_writes() executes the planned
-- writes once nothing can fail. A read does not see a planned write, so `tx` caches whatever must be read again.
-- Libraries register `flush_hooks`, which turn their cached state into planned writes.
local tx, flush_hooks = nil, {}

local function begin_transaction()
  tx = {
    writes = {}, best_effort_writes = {}, runs = {}, dirty_runs = {}, timers = {}, outbox = {}, definition_refs = {},
    removed_waiters = {},
  }
end

local function plan_write(...)
  tx.writes[#tx.writes + 1] = { ... }
end

-- Plans a write whose failure is harmless: a notification, or a message, which the sweeper would send again.
local function plan_best_effort(...)
  tx.best_effort_writes[#tx.best_effort_writes + 1] = { ... }
end

-- Calls `plan` with at most 1,000 of `values` at a time, because Lua's stack limits the number of arguments.
local function plan_in_batches(plan, command, key, values)
  for first = 1, #values, 1000 do plan(command, key, unpack(values, first, math.min(first + 999, #values))) end
end

-- Executes every planned write, or none if the ACL forbids any of them, and begins a new transaction.
local function flush_writes()
  for i = 1, #flush_hooks do flush_hooks[i]() end
  local writes, best_effort_writes, is_allowed = tx.writes, tx.best_effort_writes, redis.acl_check_cmd
  for i = 1, is_allowed and #writes or 0 do
    -- Permissions depend only on the command and its one key, so the other arguments need not be copied.
    if not is_allowed(unpack(writes[i], 1, math.min(#writes[i], 4))) then
      error({ err = 'NOPERM this user may not run ' .. writes[i][1] .. ' on ' .. writes[i][2] })
    end
  end
  for i = 1, #writes do redis.call(unpack(writes[i])) end
  for i = 1, #best_effort_writes do redis.pcall(unpack(best_effort_writes[i])) end
  begin_transaction()
end

-- Calls `operation` in a transaction of its own, so that its failure discards no other write.
-- Returns true and its result, or false and an error message.
local function run_in_own_transaction(operation, ...)
  flush_writes()
  local succeeded, result = pcall(operation, ...)
  if succeeded then
    local is_flushed, flush_error = pcall(flush_writes)
    if is_flushed then return true, result end
    result = flush_error
  end
  begin_transaction()
  return false, type(result) == 'table' and result.err or tostring(result)
end

begin_transaction()
