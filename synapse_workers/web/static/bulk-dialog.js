// The dialog that retries or cancels every run that matches the filters. It counts the runs with a dry run, asks for
// confirmation, and then shows the result.

import { postIdempotent } from "./api.js";
import { closeDialog, openDialog } from "./confirm-dialog.js";
import { formatCount, h } from "./dom.js";
import { buildHref } from "./router.js";

const MAX_LISTED_REASONS = 20;
const ACTION_LABELS = {
  retry: { verb: "Retry", pastTense: "Retried", tone: "primary", effect: "Each goes on from the step that failed." },
  cancel: {
    verb: "Cancel",
    pastTense: "Cancelled",
    tone: "danger",
    effect: "They cannot be resumed. What they have already done is not undone.",
  },
};

function renderSkippedRuns(skipped) {
  const reasons = Object.entries(skipped);
  const renderReason = ([run, reason]) =>
    h("li", h("a", { href: buildHref({ run }), click: closeDialog }, h("code", run.slice(0, 8))), " ", reason);
  const hiddenCount = reasons.length - MAX_LISTED_REASONS;
  return (
    reasons.length > 0 && [
      h("h4", `${formatCount(reasons.length, "run")} left out`),
      h(
        "ul",
        reasons.slice(0, MAX_LISTED_REASONS).map(renderReason),
        hiddenCount > 0 && h("li", `And ${hiddenCount} more.`),
      ),
    ]
  );
}

/**
 * Open the dialog and start counting the matching runs.
 * @param {"retry" | "cancel"} action
 * @param {object} filters The API's query parameters that select the runs.
 * @param {string} filterDescription A sentence that describes `filters`.
 * @param {Function} onChanged Called after the request that changes the runs has ended, even if it failed.
 */
export function openBulkDialog(action, filters, filterDescription, onChanged) {
  const { verb, pastTense, tone, effect } = ACTION_LABELS[action];
  const render = openDialog({ title: "Counting…" });
  let latest = false;
  const sendRequest = (extraParameters) =>
    postIdempotent(
      `api/runs/${action}?${new URLSearchParams({ ...filters, ...(latest && { latest }), ...extraParameters })}`,
    );

  // `dryRunResult` is undefined while a count is in progress. That disables the confirm button, so the user always
  // confirms the count that is displayed.
  function renderPrompt(title, dryRunResult, errorMessage) {
    const eligibleCount = dryRunResult && dryRunResult.matched - Object.keys(dryRunResult.skipped).length;
    const onToggle = ({ target }) => countRuns((latest = target.checked));
    const checkbox = h("input", {
      type: "checkbox",
      checked: latest || null,
      disabled: !(dryRunResult || errorMessage) || null,
      change: onToggle,
    });
    const body = [
      h("p", `${filterDescription} ${effect}`),
      action === "retry" && h("label", checkbox, " First move each to the newest version of its workflow"),
      dryRunResult && renderSkippedRuns(dryRunResult.skipped),
      h("p.problem", { role: "alert" }, errorMessage),
    ];
    const heading =
      title ?? (eligibleCount ? `${verb} ${formatCount(eligibleCount, "run")}?` : `There is no run to ${action}`);
    render({
      title: heading,
      body,
      cancelLabel: "Leave them",
      confirmLabel: `Yes, ${action} them`,
      tone,
      click: eligibleCount ? () => applyAction(dryRunResult) : null,
    });
  }

  function countRuns() {
    renderPrompt("Counting…");
    sendRequest().then(
      (dryRunResult) => renderPrompt(null, dryRunResult),
      (error) => renderPrompt("They could not be counted", null, error.message),
    );
  }

  async function applyAction(dryRunResult) {
    render({ title: "Working…", body: h("p", "It goes on if you close this.") });
    try {
      const { changed, skipped } = await sendRequest({ confirm: dryRunResult.as_of });
      render({ title: `${pastTense} ${formatCount(changed, "run")}`, body: renderSkippedRuns(skipped) });
    } catch (error) {
      renderPrompt(null, dryRunResult, `${error.message} Some may have changed. Press again: none is changed twice.`);
    }
    onChanged();
  }

  countRuns();
}
