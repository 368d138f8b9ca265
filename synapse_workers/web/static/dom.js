// DOM construction in the hyperscript style, reconciliation of new elements with existing ones, and text formatting.
// Strings are only ever inserted as text nodes, so a payload cannot inject markup.

/** Return whether `value` is a plain object, and not an array, a DOM node or null. */
export const isObject = (value) => value != null && Object.getPrototypeOf(value) === Object.prototype;

/** Return the element that has this `id`. */
export const $ = (id) => document.getElementById(id);

/** Control and bidirectional formatting characters, which could make one payload look like another. */
const UNSAFE_CHARACTERS = /[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
const escapeUnsafeCharacters = (text) =>
  text.replace(UNSAFE_CHARACTERS, (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`);

const toNodes = (children) =>
  children
    .flat(Infinity)
    .filter((child) => child || child === 0)
    .map((child) => (child instanceof Node ? child : new Text(escapeUnsafeCharacters(String(child)))));

function buildElement(createElement, selector, children) {
  const [tag, ...classes] = selector.split(".");
  const element = createElement(tag);
  if (classes.length) element.classList.add(...classes.filter(Boolean));
  const attributes = isObject(children[0]) ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element[`on${name}`] = (element.handlers ??= {})[name] = value;
    else if (value != null) element.setAttribute(name, value);
  }
  for (const child of toNodes(children)) element.append(child);
  return element;
}

/**
 * Create an HTML element: `h("p.note", { id: "x", click: handler }, "text", child, [more])`.
 * @param {string} selector A tag name, followed by any `.class` names.
 * @param {...*} children An optional object of attributes, in which a function is an event handler, and then nodes,
 *   text and nested arrays. Falsy children other than 0 are skipped.
 * @returns {HTMLElement}
 */
export const h = (selector, ...children) => buildElement((tag) => document.createElement(tag), selector, children);

/** Create an SVG element. The arguments are those of `h`. */
export const svg = (selector, ...children) =>
  buildElement((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag), selector, children);

const lastRenders = new WeakMap();

/**
 * Reconcile the children of `element` with `render()`, unless `state` has the same JSON as in the previous call.
 * Matching elements are reused, which preserves focus, typed text and a click in progress.
 */
export function renderIfChanged(element, state, render) {
  const text = JSON.stringify(state);
  if (lastRenders.has(element) && lastRenders.get(element).text === text) return;
  lastRenders.set(element, { text, render });
  setContent(element, render());
}

/** Reconcile the children of `element` with `content`, unconditionally. */
export const setContent = (element, content) => patchChildren(element, toNodes([content]));

/** Render again the nearest ancestor of `element`, or itself, that `renderIfChanged` manages. */
export function rerender(element) {
  if (lastRenders.has(element)) setContent(element, lastRenders.get(element).render());
  else rerender(element.parentElement);
}

/** Existing and new nodes that have the same key are matched in document order. */
const getNodeKey = (node) => `${node.nodeName} ${node.dataset?.key ?? node.classList?.[0] ?? ""}`;

function patchChildren(parent, newNodes) {
  const unmatchedNodes = Map.groupBy([...parent.childNodes].reverse(), getNodeKey);
  const children = newNodes.map((node) => patchNode(unmatchedNodes.get(getNodeKey(node))?.pop(), node));
  for (const node of [...unmatchedNodes.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const child of children) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
}

function patchNode(existing, node) {
  if (!existing) return node;
  if (existing instanceof Text) {
    if (existing.data !== node.data) existing.data = node.data;
    return existing;
  }
  for (const name of existing.getAttributeNames()) if (!node.hasAttribute(name)) existing.removeAttribute(name);
  for (const { name, value } of node.attributes)
    if (existing.getAttribute(name) !== value) existing.setAttribute(name, value);
  for (const name in { ...existing.handlers, ...node.handlers }) existing[`on${name}`] = node.handlers?.[name] ?? null;
  existing.handlers = node.handlers;
  patchChildren(existing, [...node.childNodes]);
  return existing;
}

/** Create a badge that shows `text` in the color of `status`. */
export const renderBadge = (status, text = status) => h(`span.badge.${status}`, text);

/** Format `number` followed by `noun`, pluralized if necessary: "1,200 runs". */
export const formatCount = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

/** Join the non-empty `texts` with a middle dot. */
export const joinParts = (...texts) => texts.filter(Boolean).join(" · ");

/** Cut `text` to `length` characters, and append an ellipsis if it was longer. */
export const truncate = (text, length) => (text.length > length ? `${text.slice(0, length)}…` : text);

/** Format `value` as JSON on one line, with spaces between its tokens. */
export const formatInlineJson = (value) => JSON.stringify(value ?? null, null, 1).replace(/\n */g, " ");

/** Format `seconds` in a unit that suits its size: "3 d", "1.5 s", "20 ms". */
export function formatDuration(seconds) {
  for (const [unit, unitSeconds] of [
    ["d", 86400],
    ["h", 3600],
    ["min", 60],
  ]) {
    if (seconds >= 2 * unitSeconds) return `${Math.round(seconds / unitSeconds)} ${unit}`;
  }
  return seconds >= 1 ? `${seconds.toFixed(1)} s` : `${Math.round(seconds * 1000)} ms`;
}

/** Format `seconds` since the epoch as a local time, with the date unless it is today. */
export function formatTimestamp(seconds) {
  const date = new Date(seconds * 1000);
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? date.toLocaleTimeString() : date.toLocaleString([], { dateStyle: "short", timeStyle: "short" });
}
