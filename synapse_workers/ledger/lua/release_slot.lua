-- Releases a slot that acquire_slot.lua granted, and wakes the first step that waits for one.
--
-- args.run_id, args.step_number, args.token, args.call_index   the slot's holder, whose lease may have ended
-- args.name          the name of the semaphore and the rate limiter
-- args.cooldown_ms   delays every caller by this much, as a Retry-After header requests
--
-- Returns nothing.
-- uses: leases
if args.cooldown_ms > 0 then
  local rate_key = 'synapse:pace:' .. args.name
  local available_at = math.max(now + args.cooldown_ms, tonumber(redis.call('HGET', rate_key, 'free') or 0))
  plan_write('HSET', rate_key, 'free', available_at)
  plan_write('PEXPIREAT', rate_key, available_at + 1000)
end
release_slot(args.name, args.run_id .. ':' .. args.step_number .. ':' .. args.token .. ':' .. args.call_index)
