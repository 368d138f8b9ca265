// The displayed status of runs and steps. A setback is a step that ended with an unsuccessful outcome, such as
// `denied` or `unverified`. A run that reaches `complete` after one must not look like a success.

import { renderBadge } from "./dom.js";

const OUTCOME_LABELS = { failed: "step failed", timeout: "timed out", needs_facts: "needs facts" };

/** Return whether `run` has not ended yet. */
export const isOpen = (run) => run.status === "running" || run.status === "waiting";

/** Return whether `run` has completed although `setbacks` is not empty. */
export const isCompletedWithSetbacks = (run, setbacks) => run.status === "completed" && setbacks.length > 0;

/** Create the badge for the status of `run`. It is gray, not green, if the run completed with `setbacks`. */
export const renderStatusBadge = (run, setbacks) =>
  renderBadge(isCompletedWithSetbacks(run, setbacks) ? "cancelled" : run.status, run.status);

/** Create a badge that lists the outcomes of `setbacks`, or return false unless `run` completed with some. */
export function renderSetbackBadge(run, setbacks) {
  const labels = new Set(setbacks.map(({ outcome }) => OUTCOME_LABELS[outcome] ?? outcome));
  return isCompletedWithSetbacks(run, setbacks) && renderBadge("setback", [...labels].join(", "));
}

/**
 * Return the status of `step`, unless that would hide a failure or setback in it, its items or their child runs.
 * @param {object} step
 * @param {string[]} setbackOutcomes The outcomes of the step's role that are unsuccessful.
 * @param {Map<number, string>} childOutcomes The unsuccessful outcome of each step's child run, by step number.
 * @returns {{tone: string, label: string}} A CSS class and the text to display.
 */
export function getDisplayStatus(step, setbackOutcomes = [], childOutcomes) {
  const parts = [step, ...step.items];
  if (parts.some((part) => part.status === "failed")) return { tone: "failed", label: "failed" };
  const label = parts
    .map((part) => (setbackOutcomes.includes(part.outcome) ? part.outcome : childOutcomes.get(part.number)))
    .find(Boolean);
  return label && step.status === "completed" ? { tone: "setback", label } : { tone: step.status, label: step.status };
}
