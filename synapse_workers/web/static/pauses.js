// The button that pauses a workflow or one of its roles, and the notices for active pauses.

import { requestConfirmation } from "./confirm-dialog.js";
import { formatCount, formatTimestamp, h } from "./dom.js";

const buildActionUrl = (name, action, role) =>
  `api/workflows/${name}/${action}${role ? `?${new URLSearchParams({ role })}` : ""}`;

/** Return the pauses of the workflow `name` from the fleet's status, each with `held`, its number of held steps. */
export function getPauses(name, { paused, held }) {
  const getHeldEntries = (role) =>
    Object.entries(held).filter(([topic]) => (role ? topic === `${name}.${role}` : topic.startsWith(`${name}.`)));
  const countHeldSteps = (role) => getHeldEntries(role).reduce((sum, [, stepCount]) => sum + stepCount, 0);
  return paused
    .filter(({ workflow }) => workflow === name)
    .map((pause) => ({ ...pause, held: countHeldSteps(pause.role) }));
}

/** Create the button that asks what to pause in a workflow, and then sends the request with `performAction`. */
export function renderPauseButton({ name, roles }, performAction) {
  function confirmPause() {
    const roleSelect = h(
      "select",
      h("option", { value: "" }, "The whole workflow"),
      roles.map((role) => h("option", role.name)),
    );
    const body = [
      h(
        "p",
        "No worker starts its steps until it is resumed. Steps that have begun finish, and new runs are still accepted.",
      ),
      h("label.field", h("span", "What to pause"), roleSelect),
    ];
    requestConfirmation({ title: `Pause ${name}?`, body, cancelLabel: "Keep it going", confirmLabel: "Pause" }, () =>
      performAction(buildActionUrl(name, "pause", roleSelect.value)),
    );
  }
  return h("button", { click: confirmPause }, "Pause…");
}

/** Render a notice for each of `pauses`, with a Resume button if the caller has the `operate` permission. */
export const renderPauses = (pauses, { can, performAction }) =>
  pauses.map(({ workflow, role, since, held }) =>
    h(
      "div.callout.waiting",
      { "data-key": `pause ${workflow} ${role}` },
      h(
        "div",
        h("b", `${role ? `The role ${role}` : workflow} is paused`),
        h("p", `Since ${formatTimestamp(since)}, with ${formatCount(held, "step")} held back.`),
      ),
      can.includes("operate") &&
        h(
          "button",
          { click: () => performAction(buildActionUrl(workflow, "resume", role), { subjectId: since }) },
          "Resume",
        ),
    ),
  );
