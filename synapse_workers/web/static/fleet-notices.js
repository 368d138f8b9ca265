// The memory forecast, and the notices for a workflow's missed ticks and expired signals.

import { formatCount, formatDuration, formatTimestamp, h, joinParts } from "./dom.js";

const renderNotice = (title, detail) => h("div.callout.waiting", h("div", h("b", title), h("p", detail)));

function formatMemoryForecast(memory) {
  const { used_bytes: usedBytes, limit_bytes: limitBytes } = memory;
  // A measurement of less than an hour is dominated by start-up allocations.
  const seconds = memory.is_nearly_full || memory.measured_seconds >= 3600 ? memory.seconds_until_full : null;
  return joinParts(
    limitBytes ? `Redis ${Math.round((100 * usedBytes) / limitBytes)}% used` : "",
    seconds === 0 && "full",
    seconds > 0 && (seconds > 365 * 86400 ? "full in over a year" : `full in ${formatDuration(seconds)}`),
  );
}

/** Return the text of the fleet badge for `workerCount` workers and the `memory` forecast, which may be null. */
export const formatFleetSummary = (workerCount, memory) =>
  joinParts(formatCount(workerCount, "worker"), memory && formatMemoryForecast(memory));

/** Render the warnings in the fleet's `status` that apply to the workflow `name`. */
export function renderFleetNotices(name, status) {
  const [missed, expired] = [status.missed_ticks, status.expired_signals].map((entries) =>
    new Map(Object.entries(entries)).get(name),
  );
  return [
    status.memory?.is_nearly_full &&
      renderNotice(formatMemoryForecast(status.memory), "Add memory, or set SYNAPSE_RETENTION."),
    missed &&
      renderNotice(
        formatCount(missed.count, "missed tick"),
        `The last was due at ${formatTimestamp(missed.last_due)}. ${missed.reason}`,
      ),
    expired &&
      renderNotice(
        formatCount(expired.count, "expired signal"),
        `The last was "${expired.last_name}", at ${formatTimestamp(expired.last_expired)}. No step consumed it.`,
      ),
  ];
}
