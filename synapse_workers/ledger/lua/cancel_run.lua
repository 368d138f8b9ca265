-- Cancels an open run or a halted child run. Workers find out when they next renew its leases.
--
-- args.run_id, args.request_token, args.fingerprint   see lib/idempotency.lua
--
-- Returns a result of apply_once. The rejection code is the status of a run that has completed or failed.
-- uses: idempotency lifecycle
return apply_once(function(run)
  if run.header.status == 'cancelled' then return nil end
  if not (OPEN_RUN_STATUSES[run.header.status] or run.header.halted) then return run.header.status end
  cancel_run(run, '"Cancelled on request."')
end)
