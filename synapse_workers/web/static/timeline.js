// The timeline: one card for each step of a run, in order.

import { formatCount, formatDuration, h, joinParts, renderBadge, renderIfChanged } from "./dom.js";
import { isProof } from "./proof.js";
import { renderRulebookStep } from "./rulebook.js";
import { getDisplayStatus, isCompletedWithSetbacks } from "./run-status.js";
import { formatTokenUsage, renderStepEvents, renderStreamingText } from "./step-events.js";
import { createViewStateHandler, getViewState, renderCollapsible, renderFieldList, renderPayload } from "./values.js";

const ITEM_PAGE_SIZE = 25;
const DECISION_OUTCOMES = ["decided", "needs_facts", "conflict"];

/**
 * Update the timeline in place. Each step keeps its list item, so an unchanged step is not rendered again.
 * @param {HTMLOListElement} list
 * @param {object} trace The run, its graph, its links and its setbacks.
 * @param {object[]} events The run's events.
 * @param {Map<number, string>} streamedTexts The partial reply of each running step, by step number.
 */
export function updateTimeline(list, trace, events, streamedTexts) {
  const { run } = trace;
  const context = {
    run,
    streamedTexts,
    childOutcomes: new Map(trace.setbacks.filter(({ child }) => child).map(({ step, outcome }) => [step, outcome])),
    roles: new Map(trace.graph.roles.map((role) => [role.name, role])),
    links: new Map(trace.links.map((link) => [link.number, link])),
    steps: new Map(run.steps.map((step) => [step.number, step])),
    events: Map.groupBy(events, (event) => event.step),
  };
  const times = run.steps.map((step) => step.ended ?? step.started);
  const endTime = run.status === "running" ? Date.now() / 1000 : (run.ended ?? 0);
  const totalSeconds = Math.max(endTime, events.at(-1)?.time ?? 0, ...times, run.created + 0.001) - run.created;
  const unstartedLinks = trace.links.filter((link) => !link.input && !context.steps.has(link.number));
  const steps = [...run.steps, ...unstartedLinks.map((link) => ({ ...link, items: [] }))];

  while (list.childElementCount > steps.length + 1) list.lastChild.remove();
  while (list.childElementCount < steps.length + 1) list.append(h("li"));
  steps.forEach((step, index) => {
    const item = list.children[index];
    const state = [
      run.run_id,
      step,
      [step, ...step.items].map(({ number }) => [context.events.get(number)?.length, streamedTexts.get(number)]),
    ];
    Object.assign(item, { className: `step card ${getStepStatus(step, context).tone}` }).dataset.role = step.role;
    renderIfChanged(item, [state, context.links.get(step.number)?.sources], () => renderStep(step, step.role, context));
    const start = (step.started ?? run.created) - run.created;
    const stepSeconds = step.started ? (step.ended ?? run.created + totalSeconds) - step.started : 0;
    item.style.setProperty("--start-fraction", start / totalSeconds);
    item.style.setProperty("--duration-fraction", stepSeconds / totalSeconds);
  });
  const last = Object.assign(list.lastChild, {
    className: run.output ? `step card ${isCompletedWithSetbacks(run, trace.setbacks) ? "setback" : "completed"}` : "",
  });
  delete last.dataset.role;
  renderIfChanged(
    last,
    [run.run_id, run.output],
    () =>
      run.output && [
        h("header", h("h3", "complete")),
        renderFieldList(`${run.run_id} output`, Object.entries(run.output)),
      ],
  );
}

const getStepStatus = (step, { roles, childOutcomes }) =>
  getDisplayStatus(step, roles.get(step.role)?.setbacks, childOutcomes);

function getStepInput(step, { run, roles, links, steps }) {
  const link = links.get(step.number);
  if (!link || link.input) return link?.input;
  if (roles.get(step.role)?.kind === "aggregate") {
    const sourceSteps = link.sources
      .toSorted((a, b) => a - b)
      .map((number) => steps.get(number))
      .filter(Boolean);
    return Object.fromEntries(sourceSteps.map((source) => [source.role, source.output]));
  }
  return link.sources[0] === 0 ? run.input : steps.get(link.sources[0])?.output;
}

function renderStep(step, title, context) {
  const key = `${context.run.run_id} ${step.number}`;
  const events = context.events.get(step.number) ?? [];
  const input = getStepInput(step, context);
  // Trust a proof only in the output of a solve role. Other roles can forward or fabricate one.
  const kind = step.items.length ? "items" : context.roles.get(step.role)?.kind;
  const hasSolverResult = kind === "solve" && /^(un)?verified$/.test(step.outcome);
  const decision = kind === "rulebook" && DECISION_OUTCOMES.includes(step.outcome) ? step.output : null;
  const text = events.findLast(({ type }) => type === "text_read")?.data.text;
  const replyCount = events.filter(({ type }) => type === "model_replied").length;
  const renderEvents = () =>
    renderStepEvents(key, events, hasSolverResult && isProof(step.output?.proof) ? step.output : null);
  const { tone, label } = getStepStatus(step, context);
  const summary = joinParts(
    step.attempts > 1 && formatCount(step.attempts, "attempt"),
    formatTokenUsage(events),
    step.ended && step.started && formatDuration(step.ended - step.started),
  );
  return [
    h(
      "header",
      h("h3", title),
      renderBadge(tone, label),
      step.outcome && step.outcome !== label && h("span.outcome", `→ ${step.outcome}`),
      step.waiting_for && !step.needs_person && h("span.muted", `for ${step.waiting_for}`),
      h("span.muted.last", summary),
      h("span.bar", { title: "Its share of the run's time" }),
    ),
    input && renderPayload(key, "Input", input),
    decision && replyCount > 0
      ? h(
          "div.payload",
          { "data-key": "replies" },
          renderCollapsible(
            `${key} events`,
            `The model's ${replyCount > 1 ? `${replyCount} readings` : "reading"}`,
            renderEvents,
          ),
        )
      : renderEvents(),
    step.status === "running" && renderStreamingText(context.streamedTexts.get(step.number)),
    (text || decision) && renderRulebookStep(key, text, decision),
    step.items.length > 0 && renderItems(key, step.items, context),
    step.error && h("p.problem", step.error),
    step.output && renderPayload(key, "Output", step.output),
  ];
}

function renderItems(key, items, context) {
  const itemsByLabel = Map.groupBy(items, (item) => getStepStatus(item, context).label);
  const counts = [...itemsByLabel].map(([label, group]) => `${group.length} ${label}`);
  const needsAttention = (item) =>
    item.needs_person || ["failed", "setback"].includes(getStepStatus(item, context).tone);
  const sortedItems = [...items.entries()].sort(([, a], [, b]) => needsAttention(b) - needsAttention(a));
  const visibleCount = getViewState(`${key} visible count`) ?? ITEM_PAGE_SIZE;
  const renderItem = ([index, item]) =>
    h("div.step.item", { "data-key": index }, renderStep(item, `item ${index}`, context));
  const moreButton = h(
    "button",
    { click: createViewStateHandler(`${key} visible count`, visibleCount + ITEM_PAGE_SIZE) },
    "More items",
  );
  const renderContent = () =>
    h("div", sortedItems.slice(0, visibleCount).map(renderItem), visibleCount < sortedItems.length && moreButton);
  return h(
    "div.payload",
    { "data-key": "items" },
    renderCollapsible(`${key} items`, [h("span.label", "Items"), counts.join(", ")], renderContent),
  );
}
