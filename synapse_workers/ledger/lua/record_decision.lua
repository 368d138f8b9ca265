-- Records the decision on a step's pending approval question, and resumes the step.
--
-- args.run_id, args.request_token, args.fingerprint   see lib/idempotency.lua
-- args.step_number, args.question_id                  the question that the decision answers
-- args.decider, args.assignee                         who decides, and for whom; absent if there is no assignee
-- ARGV[2]                                             the "decided" event
--
-- Returns a result of apply_once. The rejection codes are "question_closed", and "decider_conflict" if the decider has
-- already decided for a different assignee in this tree of runs (separation of duties).
-- uses: idempotency flow_control
return apply_once(function(run)
  local step = load_step(run, args.step_number)
  local is_pending = step and step.person and (step.asked or 0) == args.question_id
    and OPEN_RUN_STATUSES[run.header.status]
  if not is_pending then return 'question_closed' end
  if args.decider then
    local root_run = run.header.parent and load_run(run.header.parent.root) or run
    local deciders = cjson.decode(read_field(root_run, 'deciders') or '{}')
    if (deciders[args.decider] or args.assignee) ~= args.assignee then return 'decider_conflict' end
    deciders[args.decider] = args.assignee
    root_run.fields.deciders = cjson.encode(deciders)
    mark_dirty(root_run)
  end
  append_history_events(run, step, 2)
  resume_step(run, step)
end)
