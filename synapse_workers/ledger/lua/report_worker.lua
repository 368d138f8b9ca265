-- Records a worker's heartbeat, and adds its counter increments to the fleet's metrics.
--
-- args.worker_name          the worker
-- args.ttl_ms               how long it counts as alive; 0 when it stops
-- args.counter_increments   counter -> amount
-- args.report_token         a random token, so that a resent script does not count twice
-- ARGV[2]                   the JSON of a WorkerStatus (ledger/fleet_status.py)
--
-- Returns nothing.
local REPORT_TOKEN_TTL_MS, METRICS_TTL_MS = 60000, 7 * 86400000

-- `plan_write` and `now` are defined in prelude.lua.
plan_write('ZADD', 'synapse:workers', now + args.ttl_ms, ARGV[2])
local last_report_key = 'synapse:reported:' .. args.worker_name
if next(args.counter_increments) and redis.call('GET', last_report_key) ~= args.report_token then
  plan_write('SET', last_report_key, args.report_token, 'PX', REPORT_TOKEN_TTL_MS)
  for name, amount in pairs(args.counter_increments) do plan_write('HINCRBYFLOAT', 'synapse:metrics', name, amount) end
  plan_write('PEXPIRE', 'synapse:metrics', METRICS_TTL_MS)
end
