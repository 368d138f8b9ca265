-- Acquires a semaphore slot and a rate-limiter reservation for a running step. Fenced.
--
-- args.name          the name of the semaphore and the rate limiter
-- args.call_index    identifies the call within the lease, so that a resent script reserves only once
-- args.slot_limit    the number of slots; absent if there is no concurrency limit
-- args.interval_ms   the minimum time between two reservations; 0 if there is no rate limit
--
-- Returns 0 if the lease is lost, or else { verdict, delay_ms }:
--   "granted"   the caller has its slot, and may start after delay_ms
--   "later"     the delay is too long to spend in a worker, so the caller must ask again after delay_ms
--   "full"      no slot is free
-- uses: leases
local run, step = load_leased_step(args.run_id, args.step_number, args.token)
if not run then return 0 end
local slots_key, rate_key = 'synapse:slots:' .. args.name, 'synapse:pace:' .. args.name
local holder = get_step_id(run, step) .. ':' .. args.token .. ':' .. args.call_index

-- `step.turn` is the step's last reservation.
if step.turn and step.turn.call == args.call_index then
  return { step.turn.verdict, math.max(step.turn.at - now, 0) }
end
if args.slot_limit and redis.call('SISMEMBER', slots_key, holder) == 0
  and not has_free_slot(args.name, args.slot_limit)
then
  return { 'full', 0 }
end

local stored = redis.call('HMGET', rate_key, 'free', 'booked')
local start_at, booked_until = math.max(now, tonumber(stored[1] or 0)), tonumber(stored[2] or 0)
local verdict = start_at - now > 300 and 'later' or 'granted'
-- Each deferred caller gets a later time than the last, which avoids a thundering herd.
if verdict == 'later' then start_at = math.max(start_at, booked_until) end
if args.interval_ms > 0 then
  plan_write('HSET', rate_key, verdict == 'later' and 'booked' or 'free', start_at + args.interval_ms)
  plan_write('PEXPIREAT', rate_key, math.max(start_at + args.interval_ms, booked_until) + 1000)
  step.turn = { call = args.call_index, verdict = verdict, at = start_at }
  mark_dirty(run)
end
if args.slot_limit and verdict == 'granted' then
  plan_write('SADD', slots_key, holder)
  plan_write('PEXPIRE', slots_key, 86400000)
end
return { verdict, start_at - now }
