// Renders payloads and text of any length, with truncation and collapsible sections. Each `key` parameter identifies a
// widget in the view state, which survives rendering.

import { formatInlineJson, h, isObject, rerender, truncate } from "./dom.js";

const PREVIEW_LENGTH = 240;
const MAX_PROSE_LENGTH = 500;
const MAX_ROWS = 12;
const MAX_PREFORMATTED_LENGTH = 200_000;

/** The user's display choices by key, such as an expanded section or the length of a list. */
const viewState = new Map();

/** Return the display choice that is stored under `key`, or undefined. */
export const getViewState = (key) => viewState.get(key);

/** Return a click handler that stores `value` under `key` and renders the enclosing region again. */
export const createViewStateHandler = (key, value) => (event) => {
  event.preventDefault();
  viewState.set(key, value);
  rerender(event.currentTarget);
};

/** Create a <details> element with `summary`. `renderContent` is called only while it is open. */
export function renderCollapsible(key, summary, renderContent) {
  const isOpen = getViewState(key);
  return h(
    "details",
    { open: isOpen || null },
    h("summary", { click: createViewStateHandler(key, !isOpen) }, summary),
    isOpen && renderContent(),
  );
}

/** Render `value` as a one-line preview after `label`, which expands to indented JSON. */
export function renderPayload(key, label, value) {
  const summary = [h("span.label", label), h("code", truncate(formatInlineJson(value), PREVIEW_LENGTH))];
  return h(
    "div.payload",
    { "data-key": label },
    renderCollapsible(`${key} ${label}`, summary, () =>
      renderPreformatted(`${key} ${label}`, JSON.stringify(value, null, 2)),
    ),
  );
}

/**
 * Call `render` with the first `limit` characters or rows of `items`, and add a "Show all" button if there are more.
 */
function renderTruncated(key, items, limit, render) {
  if (items.length <= limit || getViewState(`${key} all`)) return render(items);
  return [
    render(items.slice(0, limit)),
    h("button.more", { click: createViewStateHandler(`${key} all`, true) }, "Show all"),
  ];
}

/** Render `text` in a <pre> element. */
export const renderPreformatted = (key, text) =>
  h(
    "div",
    renderTruncated(key, text, MAX_PREFORMATTED_LENGTH, (visiblePart) => h("pre", visiblePart)),
  );

/** Render `text` as wrapped prose that keeps its line breaks. */
export const renderProse = (key, text) =>
  renderTruncated(key, text, MAX_PROSE_LENGTH, (visiblePart) =>
    h("span.prose", visiblePart, visiblePart !== text && "… "),
  );

/** Render a definition list with one row for each `[name, value]` of `entries`. */
export function renderFieldList(key, entries) {
  const renderValue = (fieldKey, value) =>
    value && typeof value === "string" ? renderProse(fieldKey, value) : renderJson(fieldKey, value);
  const renderRow = ([name, value]) =>
    h("div", h("dt", truncate(name, 80)), h("dd", renderValue(`${key} ${name}`, value)));
  return renderTruncated(key, entries, MAX_ROWS, (visiblePart) => h("dl.fields", visiblePart.map(renderRow)));
}

function renderJson(key, value) {
  const text = formatInlineJson(value);
  if (text.length <= PREVIEW_LENGTH) return h("code", text);
  return h(
    "div.payload",
    renderCollapsible(key, h("code", truncate(text, PREVIEW_LENGTH)), () =>
      renderPreformatted(key, JSON.stringify(value, null, 2)),
    ),
  );
}

/** Render any JSON `value`: inline if it is short, and otherwise as a field list or a collapsible section. */
export function renderAnyValue(key, value) {
  if (typeof value === "string") return renderProse(key, value);
  const text = formatInlineJson(value);
  return isObject(value) && (text.length > PREVIEW_LENGTH || text.includes("\\n"))
    ? renderFieldList(key, Object.entries(value))
    : renderJson(key, value);
}
