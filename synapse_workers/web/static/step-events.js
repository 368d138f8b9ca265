// Renders the events of one step: each proposal next to its rejection or tool result, and notes for runtime events.

import { describeCorrections } from "./approval.js";
import { formatDuration, formatTimestamp, h, renderBadge } from "./dom.js";
import { isProof, renderProof } from "./proof.js";
import { renderAnyValue, renderCollapsible, renderFieldList, renderPreformatted } from "./values.js";
import { renderRunLink } from "./waits.js";

const EVENT_NOTES = {
  attempt_failed: (data) =>
    `The attempt failed, and the next came after ${formatDuration(data.retry_in)}: ${data.error}`,
  arguments_normalized: (data, eventKey) => [
    `The arguments of ${data.tool} after validation: `,
    renderAnyValue(eventKey, data.arguments),
  ],
  lease_lost: () => "Its worker went silent, so the step was sent again.",
  asked: (data) =>
    `Asked ${data.assignee ?? "a person"} for approval.${data.refused ? ` The correction was refused: ${data.refused}` : ""}`,
  waiting: (data) => `Began to wait for ${data.for}.`,
  signal: (data, eventKey) => ["Got the signal ", h("b", data.name), " ", renderAnyValue(eventKey, data.data)],
  signal_refused: (data) => `Rejected the signal ${data.name}. ${data.reason}`,
  signal_repeated: (data) => `Got the signal ${data.name} again.`,
  time_up: () => "Its time was up.",
  child_started: (data) => ["Started ", renderRunLink(data), "."],
  child_ended: (data) => `The child ${data.status === "cancelled" ? "was cancelled" : data.status}.`,
  step_retried: () => "Retried on request.",
  text_rejected: (data) => `The streamed text was taken back: ${data.reason}`,
  memory_trimmed: () => "The conversation's oldest turns were dropped, to fit the model's window.",
  fallback: (data) => `Fell back on ${data.function}: ${data.reason}`,
  model_error: (data) =>
    `${data.model} failed (${data.kind}): ${data.error} ` +
    (data.gave_up ? "Gave up on this model." : `Tried again after ${formatDuration(data.retry_in)}.`),
};

/** Format the total input and output tokens of `events`, or return false if none of them reports usage. */
export function formatTokenUsage(events) {
  const usages = events.map((event) => event.data.usage).filter((usage) => usage?.input_tokens != null);
  const formatTotal = (kind) => usages.reduce((sum, usage) => sum + (usage[kind] ?? 0), 0).toLocaleString("en");
  return usages.length > 0 && `${formatTotal("input_tokens")} tokens in, ${formatTotal("output_tokens")} out`;
}

/**
 * Render a step's events in order.
 * @param {string} key Identifies the step in the stored view state.
 * @param {object[]} events
 * @param {object | null} result A solve role's output. Its proof replaces the matching `solved` event, because it
 *   includes the checks that ran after that event.
 */
export function renderStepEvents(key, events, result) {
  const rows = [];
  const resultSlots = new Map();
  const isFinal = (proof) => result?.proof.digest === proof.digest;
  for (const event of events) {
    const { type, data } = event;
    const eventKey = `${key} event ${event.id}`;
    if (type === "proposed") {
      rows.push(renderProposals(eventKey, event, resultSlots));
    } else if (type === "rejected" || type === "tool_result") {
      const resultElement = type === "rejected" ? renderRejection(data) : renderToolResult(eventKey, data);
      resultSlots.has(data.id) ? resultSlots.get(data.id).append(resultElement) : rows.push(resultElement);
      if (isProof(data.metadata?.proof)) rows.push(renderProof({ proof: data.metadata.proof }));
    } else if (type === "decided") {
      rows.push(renderApprovalDecision(eventKey, event));
    } else if (type === "fallback_failed") {
      rows.push(renderToolResult(eventKey, { tool: "The fallback", ...data }));
    } else if (type === "model_replied") {
      rows.push(h("div.proposal", renderByline(`${data.model} replied`, event), renderAnyValue(eventKey, data.text)));
    } else if (type === "solved" && data.constraints?.probe) {
      rows.push(h("p.aside", `Solved again, to see ${data.constraints.probe}.`));
    } else if (type === "solved" && !isFinal(data.proof)) {
      rows.push(renderProof({ ...data, isCandidate: true }));
    } else if (Object.hasOwn(EVENT_NOTES, type)) {
      rows.push(h("div.aside", EVENT_NOTES[type](data, eventKey)));
    }
  }
  return [rows, result && renderProof(result)];
}

/** Render the partial `text` of a streamed reply. The proposal replaces it when the reply is complete. */
export const renderStreamingText = (text) =>
  text &&
  h(
    "div.proposal",
    { "data-key": "writing" },
    renderByline("The model is writing. No rule has checked this yet."),
    h("span.prose.writing", text),
  );

const renderByline = (text, event) =>
  h("div.muted.byline", h("span", text), event && h("span", formatTokenUsage([event])));

function renderProposals(eventKey, event, resultSlots) {
  const { data } = event;
  // A rule that only selects an outcome is shown as one line.
  if ("rule" in data && data.steps.every((step) => "outcome" in step)) {
    const [step] = data.steps;
    const reason = data.when ? [", because ", h("code", data.when)] : ". It has no condition.";
    resultSlots.delete(step?.id);
    return h("p.aside", `Rule ${data.rule} chose `, h("b", step?.outcome), reason);
  }
  const author = "rule" in data ? `Rule ${data.rule}${data.when ? ` (${data.when})` : ""}` : data.model;
  const renderRow = (step, index, content) => {
    const resultElement = h("div.verdicts", !step.id && data.fault && renderRejection(data.fault));
    resultSlots.set(step.id, resultElement);
    const byline = renderByline(`${author ?? "The planner"} proposed`, index === 0 && event);
    return h("div.halves", h("div.proposal", byline, content), resultElement);
  };
  if (!data.steps.length)
    return renderRow({}, 0, [h("b", "no step "), data.text && renderAnyValue(eventKey, data.text)]);
  return data.steps.map((step, index) => {
    const content = renderAnyValue(`${eventKey} ${index}`, step.malformed ?? step.arguments ?? step.output);
    return renderRow(step, index, [h("b", step.tool ?? `finish as ${step.outcome}`), " ", content]);
  });
}

function renderApprovalDecision(eventKey, { time, data: { verdict, by, stated, comment, saw, data, before } }) {
  if (verdict === "timeout") return h("div.aside", "Nobody answered in time.");
  return h(
    "div.aside",
    h(
      "p",
      by ? h("b", by) : "A person",
      stated && " (as stated, not checked)",
      ` ${verdict} it at ${formatTimestamp(time)}`,
      comment ? [": ", h("q", comment)] : ".",
    ),
    data && h("p", `Changed ${describeCorrections(before, data).join(", and ")}.`),
    saw &&
      h(
        "div.payload",
        renderCollapsible(eventKey, "What they saw", () => renderFieldList(`${eventKey} saw`, Object.entries(saw))),
      ),
  );
}

const renderRejection = ({ rule, code, reason }) =>
  h("div.rejection", h("div.byline", h("b", `Rejected by ${rule}`), renderBadge("failed", code)), reason);

function renderToolResult(eventKey, { tool, output, error, metadata }) {
  if (error == null)
    return h("div.result", renderByline(`Allowed, and ${tool} returned`), renderAnyValue(eventKey, output));
  return h(
    "div.rejection",
    h("div.byline", h("b", `${tool} failed`)),
    error,
    renderTraceback(eventKey, metadata?.traceback),
  );
}

/** The type is checked because a tool can put any value in its metadata. */
const renderTraceback = (eventKey, text) =>
  typeof text === "string" &&
  h(
    "div.payload",
    renderCollapsible(`${eventKey} traceback`, "Traceback", () => renderPreformatted(`${eventKey} traceback`, text)),
  );
