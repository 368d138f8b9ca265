-- Deletes buffered signals. One request may call this script several times, each with a batch of buffers.
--
-- args.subjects                             the buffers
-- args.request_key, args.deduplication_ms   store the time of the request's first call. Later signals are kept, so a
--                                           repeat of the request deletes no others. See lib/requests.lua
--
-- Returns the number of signals that this call deleted, or "key_reused".
-- uses: signals requests
local cutoff_us, is_key_reused = read_request_result()
if is_key_reused then return 'key_reused' end
if not cutoff_us then
  cutoff_us = get_microseconds()
  store_request_result(cutoff_us, args.deduplication_ms)
end
local discarded_count = 0
for _, subject in ipairs(args.subjects) do
  local count, signal = 0, read_buffered_signal(subject, 0)
  while signal and signal.sent_at_us <= tonumber(cutoff_us) do
    count = count + 1
    signal = read_buffered_signal(subject, count)
  end
  if count > 0 then
    plan_write('LTRIM', 'synapse:mail:' .. subject, count, -1)
    index_signal_buffer(subject, signal)
  end
  discarded_count = discarded_count + count
end
return discarded_count
