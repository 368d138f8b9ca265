// The filter controls above the run list. Their values are stored in the route.

import { openBulkDialog } from "./bulk-dialog.js";
import { $, h, renderIfChanged } from "./dom.js";
import { getRoute, navigateTo } from "./router.js";

const STATUSES = ["running", "waiting", "completed", "failed", "cancelled"];
const PERIOD_LABELS = { "1h": "Last hour", "24h": "Last day", "7d": "Last week" };
const BULK_ACTIONS = {
  failed: ["retry", "Retry all…"],
  running: ["cancel", "Cancel all…"],
  waiting: ["cancel", "Cancel all…"],
};
const SEARCH_DEBOUNCE_MS = 300;

/** The route changes that clear every filter and the pagination cursor. */
export const NO_FILTERS = { status: null, q: null, outcome: null, since: null, before: null };
const setFilters = (changes) => navigateTo({ ...changes, before: null });

/**
 * Convert the route's filters to the API's query parameters. A search covers every workflow.
 * @param {object[]} workflows The served workflows, whose label names identify a NAME=VALUE search.
 * @returns {object}
 */
export function getApiFilters(workflows) {
  const { workflow, status, q, outcome, since } = getRoute();
  // Require a known label name, because an idempotency key can also contain "=".
  const isLabel = workflows.some(({ labels }) => labels.some((name) => q?.startsWith(`${name}=`)));
  const parameters = {
    workflow: !q && workflow,
    status: STATUSES.includes(status) && status,
    [isLabel ? "label" : "q"]: q,
    outcome,
    since,
  };
  return Object.fromEntries(Object.entries(parameters).filter(([, value]) => value));
}

function describeFilters({ workflow, status, label, q, outcome, since }) {
  const conditions = [
    (label || q) && `match “${label ?? q}”`,
    outcome && `had the outcome “${outcome}”`,
    since && (PERIOD_LABELS[since] ? `started in the ${PERIOD_LABELS[since].toLowerCase()}` : `started since ${since}`),
  ].filter(Boolean);
  return `All ${status} runs of ${workflow ?? "every workflow"}${conditions.length ? ` that ${conditions.join(" and ")}` : ""}.`;
}

function renderSelect(name, emptyLabel, choices) {
  const selected = getRoute()[name] ?? "";
  const options = [["", emptyLabel], ...new Map([...(selected ? [[selected, selected]] : []), ...choices])];
  renderIfChanged($(name), options, () => options.map(([value, text]) => h("option", { value }, text)));
  if ($(name).value !== selected) $(name).value = selected;
}

/**
 * Update the filter controls and the bulk action button from the route.
 * @param {object | undefined} workflow The selected workflow.
 * @param {object[]} workflows All served workflows.
 * @param {boolean} canBulkEdit Whether to offer retrying or cancelling all matching runs.
 * @param {Function} onRunsChanged Called after a bulk retry or cancellation.
 */
export function renderFilters(workflow, workflows, canBulkEdit, onRunsChanged) {
  const apiFilters = getApiFilters(workflows);
  for (const button of $("filters").children) button.ariaPressed = button.textContent === (apiFilters.status ?? "all");
  $("search").placeholder = `Search by ${[...(workflow?.labels.slice(0, 1) ?? []), "key"].join(", ")} or id`;
  const outcomes = [...new Set(workflow?.roles.flatMap((role) => role.outcomes))].sort();
  renderSelect(
    "outcome",
    "Any outcome",
    outcomes.map((outcome) => [outcome, outcome]),
  );
  renderSelect("since", "Any time", Object.entries(PERIOD_LABELS));
  const [action, label] = BULK_ACTIONS[apiFilters.status] ?? [];
  Object.assign($("bulk"), {
    hidden: !(action && canBulkEdit),
    onclick: () => openBulkDialog(action, apiFilters, describeFilters(apiFilters), onRunsChanged),
  });
  renderIfChanged($("bulk"), label, () => label);
}

function syncSearchInput() {
  const { q = "" } = getRoute();
  if (!debounceTimer && $("search").value.trim() !== q) $("search").value = q;
}

let debounceTimer = null;
$("search").oninput = () => {
  clearTimeout(debounceTimer);
  debounceTimer = setTimeout(() => {
    debounceTimer = null;
    setFilters({ q: $("search").value.trim() });
  }, SEARCH_DEBOUNCE_MS);
};
for (const name of ["outcome", "since"]) $(name).onchange = () => setFilters({ [name]: $(name).value });
$("filters").append(
  ...[null, ...STATUSES].map((status) => h("button", { click: () => setFilters({ status }) }, status ?? "all")),
);
addEventListener("hashchange", syncSearchInput);
syncSearchInput();
