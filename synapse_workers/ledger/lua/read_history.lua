-- Reads a page of the events that a running step replays. Fenced.
--
-- args.offset   the number of bytes of `step.history`, a space-separated list of event indexes, to skip
--
-- Returns { next offset, previous event, event... }, or 0 if the lease is lost. The previous event is the one just
-- before the page, or "". The caller compares it with its cache, to detect writes that a failover has lost.
-- uses: leases
local run, step = load_leased_step(args.run_id, args.step_number, args.token)
if not run then return 0 end
local previous_index = string.match(string.sub(step.history, math.max(args.offset - 12, 1), args.offset), '(%d+) $')
local page, bytes, next_offset = {}, 0, args.offset
for index in string.gmatch(string.sub(step.history, args.offset + 1), '%d+') do
  page[#page + 1] = redis.call('LINDEX', 'synapse:events:' .. run.id, index)
  bytes, next_offset = bytes + #page[#page], next_offset + #index + 1
  if bytes > PAGE_BYTES or #page == PAGE_ITEMS then break end
end
return {
  next_offset, previous_index and redis.call('LINDEX', 'synapse:events:' .. run.id, previous_index) or '', unpack(page)
}
