// The top of the run view: the run's status and summary, and the callouts for what it needs from the user.

import { renderApproval } from "./approval.js";
import { requestConfirmation } from "./confirm-dialog.js";
import { formatCount, formatDuration, formatTimestamp, h, joinParts, truncate } from "./dom.js";
import { buildHref } from "./router.js";
import { NO_FILTERS } from "./run-filters.js";
import { formatLabels } from "./run-list.js";
import { isCompletedWithSetbacks, isOpen, renderSetbackBadge, renderStatusBadge } from "./run-status.js";
import { formatTokenUsage } from "./step-events.js";
import { renderRunLink, renderWait } from "./waits.js";

const MAX_WAITING_STEPS = 25;
const MAX_SETBACKS = 5;

/** The data-key stops reconciliation from turning one button into another while the pointer is over it. */
const renderButton = (run, className, label, click) =>
  h(`button.${className}`, { "data-key": `${run.run_id} ${label}`, click }, label);

/**
 * Render the run's title, summary and labels, with a button that cancels it or runs it again.
 * @param {object} trace The run and its setbacks.
 * @param {object[]} events The run's events.
 * @param {object} actions `can` (the caller's permissions), `performAction(path, options)` and, if the caller can
 *   start runs, `runAgain()`.
 */
export function renderRunHeader({ run, setbacks }, events, { can, performAction, runAgain }) {
  const rejectionCount = events.filter((event) => event.type === "rejected").length;
  const summary = joinParts(
    `started ${formatTimestamp(run.created)}`,
    run.ended && `took ${formatDuration(run.ended - run.created)}`,
    formatCount(run.steps.length, "step"),
    rejectionCount && formatCount(rejectionCount, "rejection"),
    formatTokenUsage(events),
    run.usage.cost != null && `cost ${run.usage.cost.toLocaleString("en", { maximumSignificantDigits: 3 })}`,
  );
  const labels = formatLabels(run).map((q) =>
    h("a.badge", { href: buildHref({ ...NO_FILTERS, q }), title: "Find runs with this label" }, q),
  );
  const name = h("a", { href: buildHref({ run: null }), title: "The workflow's page" }, run.workflow);
  const title = h(
    "h1",
    name,
    h("code.muted", run.run_id),
    renderStatusBadge(run, setbacks),
    renderSetbackBadge(run, setbacks),
  );
  return [
    h(
      "div",
      title,
      h("p.muted", summary, run.parent && [" · a child of ", renderRunLink(run.parent)]),
      labels.length > 0 && h("p.labels", labels),
    ),
    isOpen(run)
      ? can.includes("operate") && renderButton(run, "danger", "Cancel run", () => confirmCancel(run, performAction))
      : runAgain && renderButton(run, "", "Run again", runAgain),
  ];
}

function confirmCancel(run, performAction) {
  const title = `Cancel run ${run.run_id.slice(0, 8)} of ${run.workflow}?`;
  const body = h("p", "Its open steps stop, and it cannot be resumed. What it has already done is not undone.");
  requestConfirmation({ title, body, cancelLabel: "Keep it", confirmLabel: "Yes, cancel it", tone: "danger" }, () =>
    performAction(`api/runs/${run.run_id}/cancel`),
  );
}

/** Return the steps and fan-out items of `run` that wait for a person, a signal, a timer or a child run. */
export const getWaitingSteps = (run) =>
  run.steps
    .flatMap((step) => [step, ...step.items])
    .filter((step) => step.status === "waiting" && (step.needs_person || step.wait || step.child));

const describeSetbackLocation = ({ role, item }) => (item == null ? role : `Item ${item} of ${role}`);

/**
 * Render the run's failure with retry buttons, or its setbacks, or its pending approvals and waits.
 * @param {object} trace The run, its graph and its setbacks.
 * @param {boolean} isOutdated Whether the workflow has changed since the run started.
 * @param {object} actions As for `renderRunHeader` and `renderApproval`.
 */
export function renderCallouts(trace, isOutdated, actions) {
  const [{ run, setbacks }, { can, performAction }] = [trace, actions];
  const steps = new Map(run.steps.flatMap((step) => [step, ...step.items]).map((step) => [step.number, step]));
  if (run.status === "failed") {
    const failedSetback = setbacks.findLast((setback) => steps.get(setback.step).error === run.error);
    const text = h(
      "div",
      h("b", failedSetback ? `Dead letter: ${describeSetbackLocation(failedSetback)} failed` : "Dead letter"),
      h("p", run.error),
    );
    const createRetryHandler = (query) => () =>
      performAction(`api/runs/${run.run_id}/retry${query}`, { subjectId: run.ended });
    const buttons = [
      isOutdated && renderButton(run, "primary", "Retry on the newest version", createRetryHandler("?latest=true")),
      renderButton(run, isOutdated ? "" : "primary", "Retry", createRetryHandler("")),
    ];
    return h("div.callout.failed", text, can.includes("operate") && buttons);
  }
  if (isCompletedWithSetbacks(run, setbacks)) {
    const renderSetback = (setback) => {
      const { error, output } = steps.get(setback.step);
      const reason = error ?? (typeof output?.error === "string" && output.error);
      if (setback.child)
        return h(
          "p",
          h(
            "b",
            `${describeSetbackLocation(setback)} ran a child that met “${setback.outcome}”: `,
            renderRunLink({ run_id: setback.child }),
          ),
        );
      return h(
        "p",
        h("b", `${describeSetbackLocation(setback)} ended with “${setback.outcome}”`),
        reason && `: ${truncate(reason, 400)}`,
      );
    };
    const hiddenCount = setbacks.length - MAX_SETBACKS;
    return h(
      "div.callout.setback",
      h(
        "div",
        setbacks.slice(0, MAX_SETBACKS).map(renderSetback),
        hiddenCount > 0 && h("p", `And ${hiddenCount} more.`),
      ),
    );
  }
  const waitingSteps = getWaitingSteps(run);
  const renderWaitingStep = (step) =>
    step.needs_person ? renderApproval(run.run_id, step, actions) : renderWait(trace, step, actions);
  const visibleSteps = waitingSteps.sort((a, b) => b.needs_person - a.needs_person).slice(0, MAX_WAITING_STEPS);
  return [
    visibleSteps.map(renderWaitingStep),
    waitingSteps.length > MAX_WAITING_STEPS &&
      h("p.muted", `${formatCount(waitingSteps.length - MAX_WAITING_STEPS, "more step")} wait.`),
  ];
}
