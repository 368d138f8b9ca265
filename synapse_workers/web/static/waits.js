// Callouts for steps that wait for a signal, a timer or a child run, and for buffered signals that no step has
// consumed.

import { formatDeadline } from "./approval.js";
import { requestConfirmation } from "./confirm-dialog.js";
import { formatDuration, h } from "./dom.js";
import { buildHref } from "./router.js";
import { buildInitialValue, renderSchemaFields } from "./schema-form.js";

const MAX_LISTED_SIGNALS = 5;

/** The data entered for each signal, so that the user can correct it after the server has rejected it. */
const drafts = new Map();

/** Create a link to the run `run_id`. Without `workflow`, the link keeps the route's workflow. */
export const renderRunLink = ({ run_id: run, workflow }) =>
  h("a", { href: buildHref({ run, ...(workflow && { workflow }) }) }, `${workflow ?? "run"} ${run.slice(0, 8)}`);

function openSignalDialog(run, step, name, dataSchema, performAction) {
  const draftKey = `${run.run_id} ${step.number} ${name}`;
  // Copy `$defs` to the wrapper schema, so that references in `dataSchema` still resolve.
  const schema = {
    $defs: dataSchema?.$defs,
    properties: { data: dataSchema ?? {} },
    required: dataSchema ? ["data"] : [],
  };
  if (!drafts.has(draftKey)) drafts.set(draftKey, buildInitialValue(schema));
  const values = drafts.get(draftKey);
  const body = [
    h(
      "p",
      "It goes to the run that has waited longest with the key ",
      h("code", step.wait.key),
      ", and cannot be taken back.",
    ),
    h(
      "fieldset",
      renderSchemaFields(schema, values, () => {}),
    ),
  ];
  const path = `api/workflows/${run.workflow}/signals/${encodeURIComponent(name)}?${new URLSearchParams({ key: step.wait.key })}`;
  requestConfirmation({ title: `Send the signal ${name}?`, body, confirmLabel: "Send" }, () =>
    performAction(path, { body: JSON.stringify(values.data), subjectId: draftKey }),
  );
}

/**
 * Render the callout of a waiting `step`, with a button for each missing signal if the caller has the `start`
 * permission.
 */
export function renderWait({ run, graph }, step, { can, performAction }) {
  const renderCard = (waitDescription, detail, buttons) =>
    h(
      "div.callout.running",
      { "data-key": `${run.run_id} ${step.number}` },
      h("div", h("b", `${step.role} waits for `, waitDescription), detail && h("p", detail)),
      buttons,
    );
  if (!step.wait) return renderCard(["its child, ", renderRunLink({ run_id: step.child })]);
  const { signals, missing, deadline } = step.wait;
  if (!signals.length) return renderCard("its timer", `It goes on at ${formatDeadline(deadline)}.`);
  const schemas = graph.roles.find(({ name }) => name === step.role).signals;
  const renderSendButton = (name) =>
    h(
      "button",
      { "data-key": name, click: () => openSignalDialog(run, step, name, schemas[name], performAction) },
      `Send ${name}…`,
    );
  const missingNote = missing.length < signals.length ? `Still missing: ${missing.join(", ")}. ` : "";
  return renderCard(
    step.waiting_for,
    `${missingNote}It times out at ${formatDeadline(deadline)}.`,
    can.includes("start") && missing.map(renderSendButton),
  );
}

function confirmDiscard({ workflow, name, key }, performAction) {
  const path = `api/workflows/${workflow}/signals/${encodeURIComponent(name)}/discard?${new URLSearchParams({ key })}`;
  const body = [h("p", "This permanently deletes the buffered signals with the key ", h("code", key), ".")];
  requestConfirmation({ title: `Discard the signal ${name}?`, body, confirmLabel: "Discard" }, () =>
    performAction(path),
  );
}

/**
 * Render the notice that lists buffered `signals`, or return false if there are none. Each has a Discard button if the
 * caller has the `operate` permission.
 */
export function renderBufferedSignals(signals, { can, performAction }) {
  const renderSignal = ({ workflow, name, key, count: signalCount, oldest_seconds: ageSeconds }) =>
    h(
      "p",
      { "data-key": `${workflow} ${name} ${key}` },
      `${name} with the key `,
      h("code", key),
      signalCount > 1 && `, ${signalCount} times`,
      `, for ${formatDuration(ageSeconds)} `,
      can.includes("operate") &&
        h("button", { click: () => confirmDiscard({ workflow, name, key }, performAction) }, "Discard…"),
    );
  const moreNote = signals.length > MAX_LISTED_SIGNALS && h("p", "And more: see ", h("code", "synapse status"));
  return (
    signals.length > 0 &&
    h(
      "div.callout.halted",
      h(
        "div",
        h("b", "Signals that no run has taken"),
        signals.slice(0, MAX_LISTED_SIGNALS).map(renderSignal),
        moreNote,
      ),
    )
  );
}
