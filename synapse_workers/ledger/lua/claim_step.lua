-- Leases the step that a Celery message names.
--
-- args.message_id, args.queue                      the message, and the queue from which the worker took it
-- args.worker_name, args.token, args.lease_ms      the new lease's holder, fencing token and duration
-- args.is_tracing                                  whether the worker exports traces
--
-- Returns the JSON of a StepClaim (ledger/records.py), "newer_format", or nil if the step is no longer queued.
-- uses: leases
return claim_step(args.message_id, args.queue, args)
