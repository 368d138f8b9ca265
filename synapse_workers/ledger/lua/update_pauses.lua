-- Pauses or resumes workflows and roles. After a resume, a timer makes the sweeper release the held steps.
--
-- args.pause_name      optional: the "WORKFLOW" or "WORKFLOW.ROLE" to pause
-- args.resume_names    optional: the pauses to end
-- args.request_key     deduplicates the request. See lib/requests.lua
-- args.call_id         a random id of this call
-- args.deduplication_ms  how long it is deduplicated; absent for no limit
--
-- Returns the call_id of the call that first made this request, or "key_reused".
-- uses: steps requests
-- A resent request must not undo a change that another client has made since.
local first_call_id, is_key_reused = read_request_result()
if is_key_reused then return 'key_reused' end
if first_call_id then return first_call_id end
store_request_result(args.call_id, args.deduplication_ms)
pauses = pauses or {}
if args.pause_name then pauses[args.pause_name] = pauses[args.pause_name] or now end
for _, name in ipairs(args.resume_names or {}) do
  pauses[name], tx.timers['pause:' .. name] = nil, now
end
if next(pauses) then
  plan_write('SET', 'synapse:paused', cjson.encode(pauses))
else
  plan_write('DEL', 'synapse:paused')
end
return args.call_id
