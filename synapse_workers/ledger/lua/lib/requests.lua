-- Deduplicates a client's request by storing its result, and detects an idempotency key that is reused.
--
-- args.request_key          the key that stores "RESULT FINGERPRINT"
-- args.legacy_request_key   optional: the key under which storage formats 1 and 2 have the result alone
-- args.fingerprint          one or more digests of the request, separated by spaces. See ledger/idempotency.py

local function matches_fingerprint(stored_fingerprint)
  for digest in string.gmatch(args.fingerprint, '%S+') do
    if string.find(stored_fingerprint, digest, 1, true) then return true end
  end
  return false
end

-- Returns the stored result, or a false value if the request is new. The second value is true if the result belongs
-- to a different request.
local function read_request_result()
  local stored = redis.call('GET', args.request_key)
  if not stored then return args.legacy_request_key and redis.call('GET', args.legacy_request_key) end
  local result, stored_fingerprint = string.match(stored, '^(%S*) (.*)')
  return result, not matches_fingerprint(stored_fingerprint)
end

local function store_request_result(result, ttl_ms)
  local value = result .. ' ' .. args.fingerprint
  if ttl_ms then return plan_write('SET', args.request_key, value, 'PX', ttl_ms) end
  plan_write('SET', args.request_key, value)
end
