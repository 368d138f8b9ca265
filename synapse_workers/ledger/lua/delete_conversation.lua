-- Deletes a conversation.
--
-- args.conversation_name   the conversation
-- args.request_key         deduplicates the request, so that resending it does not delete later exchanges
-- args.deduplication_ms  how long it is deduplicated; absent for no limit
--
-- Returns the number of exchanges that the request deleted, or "key_reused".
-- uses: requests
local conversation_key = 'synapse:memory:' .. args.conversation_name
local stored_result, is_key_reused = read_request_result()
if is_key_reused then return 'key_reused' end
if stored_result then return tonumber(stored_result) end
local exchange_count = redis.call('LLEN', conversation_key)
plan_write('DEL', conversation_key)
store_request_result(exchange_count, args.deduplication_ms)
return exchange_count
