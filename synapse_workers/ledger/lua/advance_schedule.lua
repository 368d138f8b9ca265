-- Advances a schedule by compare-and-swap, so that only one of several processes handles each tick.
--
-- args.workflow           the scheduled workflow
-- args.schedule_key       the key that stores the time of the next tick; absent to record args.missed only
-- args.expected_tick_at   its expected value, as text; "" if it is unset
-- args.next_tick_at       its new value
-- args.has_fired          true to record the current time as that of the workflow's last tick
-- args.message_kind       set to send the message "KIND:TIME" to args.queue, which keeps only its newest message
-- args.missed             set to record ticks that started no run: their `count`, the Unix time of the last
--                         (`last_due`) and the `reason`
--
-- Returns 1, or 0 if the key did not have the expected value.
-- uses: steps
if args.schedule_key then
  if (redis.call('GET', args.schedule_key) or '') ~= args.expected_tick_at then return 0 end
  plan_write('SET', args.schedule_key, args.next_tick_at)
end
if args.message_kind then
  plan_best_effort('DEL', args.queue)
  local message_id = args.message_kind .. ':' .. now_text
  local task = string.match(args.queue, '^[^@]+')
  plan_best_effort('LPUSH', args.queue, build_celery_message(task, args.queue, message_id))
end
if args.has_fired then
  plan_write('HSET', 'synapse:ticks', args.workflow, now)
  plan_write('PEXPIRE', 'synapse:ticks', 32 * 86400000)
end
if args.missed then
  local stored = cjson.decode(redis.call('HGET', 'synapse:missed', args.workflow) or '{"count":0}')
  -- A resent script has the same `last_due`.
  if stored.last_due ~= args.missed.last_due then
    args.missed.count = args.missed.count + stored.count
    plan_write('HSET', 'synapse:missed', args.workflow, cjson.encode(args.missed))
  end
end
return 1
