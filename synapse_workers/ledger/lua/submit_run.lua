-- Starts a run, unless its idempotency key or its id has already started one.
--
-- args      the new run: see build_new_run in ledger/commands.py. With an idempotency key, it also has the input's
--           `fingerprint`, and `legacy_once`, the key under which formats 1 and 2 have the run's id
-- ARGV[2]   its input
-- ARGV[3]   the workflow's definition, after a "definition_missing" rejection
--
-- Returns { "accepted", run id }, { "key_reused", run id }, or a rejection of lib/admission.lua.
-- uses: admission requests
for _, key in ipairs({ args.header.once, args.legacy_once }) do
  local run_id = redis.call('GET', key)
  if run_id then
    -- A run of format 1 or 2 has no fingerprint, and its key matches any user and any input.
    local stored_fingerprint = redis.call('HGET', 'synapse:run:' .. run_id, 'fingerprint')
    if not stored_fingerprint then return { 'accepted', run_id } end
    if key == args.header.once then
      return { matches_fingerprint(stored_fingerprint) and 'accepted' or 'key_reused', run_id }
    end
  end
end
if redis.call('EXISTS', 'synapse:run:' .. args.id) == 1 then return { 'accepted', args.id } end
local rejection = check_admission(args, 3)
if rejection then return rejection end
start_run(args, ARGV[2]).fields.fingerprint = args.fingerprint
return { 'accepted', args.id }
