// The approval card: the values that a step asks a person to approve, the correction form, and the Approve and Deny
// buttons.

import { parseJson } from "./api.js";
import { formatDuration, formatInlineJson, formatTimestamp, h, isObject, rerender } from "./dom.js";
import { renderSchemaFields } from "./schema-form.js";
import { renderCollapsible, renderFieldList } from "./values.js";

const MAX_EXPANDED_FIELDS = 4;

/** The unsent input of each approval card, by key. It survives navigation to another view and back. */
const drafts = new Map();

/** Return the approval card element that has this `key`, or undefined. */
export const findApprovalCard = (key) =>
  [...document.querySelectorAll(".question")].find(({ dataset }) => dataset.key === key);

/** Format `deadline`, in seconds since the epoch, as a time and the duration that is left. */
export const formatDeadline = (deadline) =>
  `${formatTimestamp(deadline)}, in ${formatDuration(Math.max(deadline - Date.now() / 1000, 0))}`;

/**
 * Return the fields that differ between `before` and `after`, recursively. A cleared field becomes null, so that its
 * old value is not approved by accident.
 */
function diffValues(before, after) {
  const names = new Set([...Object.keys(before), ...Object.keys(after)]);
  const entries = [...names].flatMap((name) => {
    const [oldValue, newValue] = [before[name], after[name]];
    if (!isObject(oldValue) || !isObject(newValue))
      return formatInlineJson(parseJson(formatInlineJson(oldValue))) ===
        formatInlineJson(parseJson(formatInlineJson(newValue)))
        ? []
        : [[name, newValue ?? null]];
    const nestedChanges = diffValues(oldValue, newValue);
    return Object.keys(nestedChanges).length ? [[name, nestedChanges]] : [];
  });
  return Object.fromEntries(entries);
}

/**
 * Return "NAME from OLD to NEW" for each corrected field in `data`. `before` has the old values, and `path` prefixes
 * the names.
 */
export const describeCorrections = (before, data, path = "") =>
  Object.entries(data).flatMap(([name, newValue]) =>
    isObject(newValue) && isObject(before?.[name])
      ? describeCorrections(before[name], newValue, `${path}${name}.`)
      : `${path}${name} from ${formatInlineJson(before?.[name])} to ${formatInlineJson(newValue)}`,
  );

function getBlockingReason({ assignee, barred = [] }, { user, can }) {
  if (!can.includes("approve")) return "Your token may not approve.";
  if (user && assignee && ![user.name, ...user.groups].includes(assignee)) return `Only ${assignee} may answer.`;
  return (
    user &&
    barred.includes(user.name) &&
    "You have answered another approval of this run, so somebody else must answer this one."
  );
}

function renderApprovalValues(key, { show, values }) {
  const highlighted = Object.entries(show);
  const remaining = Object.entries(values).filter(([name]) => !Object.hasOwn(show, name));
  const renderRemaining = () => renderFieldList(`${key} values`, remaining);
  return [
    highlighted.length > 0 && h("div.highlighted", renderFieldList(`${key} show`, highlighted)),
    highlighted.length && remaining.length > MAX_EXPANDED_FIELDS
      ? h("div.payload", renderCollapsible(`${key} remaining`, "The other fields", renderRemaining))
      : renderRemaining(),
  ];
}

/**
 * Render the approval card of a step that waits for a person.
 * @param {string} runId
 * @param {object} step
 * @param {object} actions `caller`, `performAction(path, options)` and `getActionError(cardKey)`.
 * @param {HTMLElement} [origin] Identifies the run, in a view that shows several runs.
 * @returns {HTMLElement}
 */
export function renderApproval(runId, step, { caller, performAction, getActionError }, origin) {
  // A run in storage format 1 has no `question`, only the text in `waiting_for`.
  const question = step.question ?? { values: {} };
  const key = `${runId} ${step.number} ${question.id ?? step.waiting_for}`;
  if (!drafts.has(key)) drafts.set(key, { values: parseJson(JSON.stringify(question.values)), comment: "" });
  const [draft, savedName] = [drafts.get(key), sessionStorage.getItem("name")];
  const data = diffValues(question.values, draft.values);
  const correctionTexts = describeCorrections(question.values, data);

  const createAnswerHandler = (verdict) => () => {
    if (
      verdict === "approve" &&
      ![...findApprovalCard(key).querySelectorAll("textarea")].every((renderTextField) =>
        renderTextField.reportValidity(),
      )
    )
      return;
    const by = (!caller.user && (draft.name ?? savedName)?.trim()) || null;
    if (by) sessionStorage.setItem("name", by);
    const body = JSON.stringify({ by, comment: draft.comment.trim() || null, ...(verdict === "approve" && { data }) });
    const query = new URLSearchParams({ step: step.number, ...(step.question && { question: question.id }) });
    performAction(`api/runs/${runId}/${verdict}?${query}`, { body, subjectId: key, cardKey: key });
  };
  const renderTextField = (label, value, input, isRequired = false) =>
    h(
      "label.field",
      h("span", label, !isRequired && h("span.muted", " optional")),
      h("input", { value, input: ({ target }) => input(target.value) }),
    );
  const renderControls = () => [
    question.form &&
      h(
        "fieldset",
        { "aria-label": "Corrections" },
        renderSchemaFields(question.form, draft.values, () => rerender(findApprovalCard(key))),
      ),
    renderTextField("Comment", draft.comment, (text) => (draft.comment = text)),
    !caller.user &&
      renderTextField("Your name", draft.name ?? savedName, (text) => (draft.name = text), Boolean(question.assignee)),
    h("p.changes", correctionTexts.length > 0 && `Approving changes ${correctionTexts.join(", and ")}.`),
    h(
      "p.problem",
      { role: "alert" },
      getActionError(key) ?? (question.refused && `The last correction was refused: ${question.refused}`),
    ),
    h(
      "div.row",
      h("button.primary", { click: createAnswerHandler("approve") }, "Approve"),
      h("button", { click: createAnswerHandler("deny") }, "Deny"),
    ),
  ];
  const subject = question.tool && question.tool !== step.role ? `${step.role}'s call of ${question.tool}` : step.role;
  const blockingReason = getBlockingReason(question, caller);
  return h(
    "section.question.callout.waiting",
    { "data-key": key, "aria-label": `Approval of ${subject}` },
    h(
      "div.request",
      origin,
      h("b", `${subject} waits for ${question.assignee ?? "a person"}`),
      question.when && h("p", "Because ", h("code", question.when)),
      // Only `waiting_for` says that the approval is for repeating a call.
      (!step.question || step.waiting_for.startsWith("approval to")) && h("p", step.waiting_for),
      step.question && [
        renderApprovalValues(key, question),
        h(
          "p.muted",
          question.deadline ? `It times out at ${formatDeadline(question.deadline)}.` : "It does not time out.",
        ),
      ],
    ),
    h("div.answer", blockingReason ? h("p.muted", blockingReason) : renderControls()),
  );
}
