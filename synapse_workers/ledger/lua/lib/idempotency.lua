-- Makes a client's request to change a run idempotent: the run stores the token of each request that it has applied.
-- uses: runs

-- Calls `apply_change(run)` for the run args.run_id, unless args.request_token has been applied already.
-- `apply_change` returns nil, or a rejection code.
--
-- Returns "done", that rejection code, "unknown_run", "newer_format", or "key_reused" if the token was applied with
-- a different args.fingerprint. Formats 1 and 2 stored the request as args.legacy_token and args.legacy_fingerprint.
local function apply_once(apply_change)
  local run, is_newer_format = load_run(args.run_id)
  if not run then return is_newer_format and 'newer_format' or 'unknown_run' end
  if read_field(run, 'request:' .. args.legacy_token) == args.legacy_fingerprint then return 'done' end
  local field = 'request:' .. args.request_token
  local stored_fingerprint = read_field(run, field)
  if stored_fingerprint then return stored_fingerprint == args.fingerprint and 'done' or 'key_reused' end
  local rejection = apply_change(run)
  if rejection then return rejection end
  run.fields[field] = args.fingerprint
  mark_dirty(run)
  return 'done'
end
