// The paginated run list in the sidebar.

import { $, formatDuration, formatTimestamp, h, joinParts, renderIfChanged } from "./dom.js";
import { buildHref, getRoute, navigateTo } from "./router.js";
import { getApiFilters, NO_FILTERS } from "./run-filters.js";
import { renderSetbackBadge, renderStatusBadge } from "./run-status.js";

/** Build the API URL of the page of runs that the route selects. `workflows` are all the served workflows. */
export function buildRunListUrl(workflows) {
  const { before } = getRoute();
  return `api/runs?${new URLSearchParams({ brief: true, limit: 30, ...getApiFilters(workflows), ...(before && { before }) })}`;
}

/** Return the labels of a run as NAME=VALUE strings. */
export const formatLabels = ({ labels }) => Object.entries(labels).map(([name, value]) => `${name}=${value}`);

/**
 * Render the list and its pagination buttons. `page` has `runs` and `next`, or an `error`, and is null while
 * loading.
 */
export function renderRunList(page) {
  const { workflow, q, before, run: selectedRunId } = getRoute();
  $("older").hidden = !page?.next;
  $("older").onclick = () => navigateTo({ before: page.next });
  $("newest").hidden = !before;
  const renderRow = (run) =>
    h(
      "a",
      {
        href: buildHref({ workflow: run.workflow, run: run.run_id, view: null }),
        "aria-current": run.run_id === selectedRunId,
      },
      h("span", h("code", run.run_id.slice(0, 8)), run.workflow !== workflow && ` ${run.workflow}`),
      renderSetbackBadge(run, run.setbacks) || renderStatusBadge(run, run.setbacks),
      h("span.preview", joinParts(...formatLabels(run)) || run.preview),
      h("span.muted", formatTimestamp(run.created)),
      h("span.muted", run.ended && formatDuration(run.ended - run.created)),
    );
  renderIfChanged($("runs"), [page, location.hash], () => {
    if (!page || page.runs.length) return page?.runs.map((run) => h("li", { "data-key": run.run_id }, renderRow(run)));
    if (buildHref(NO_FILTERS) === buildHref({})) return h("li.muted.empty", page.error ?? "No runs yet.");
    return h(
      "li.muted.empty",
      h("p", page.error ?? "No run matches."),
      q &&
        h(
          "p",
          "A search finds the whole value of one of a workflow's ",
          h("code", "labels"),
          ", an idempotency key or the start of an id.",
        ),
      h("a", { href: buildHref(NO_FILTERS) }, "Clear the filters"),
    );
  });
}

$("newest").onclick = () => navigateTo({ before: null });
