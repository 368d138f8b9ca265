// DOM and time helpers. Strings are always inserted as text, never parsed as HTML.

export const getElement = (id) => document.getElementById(id);
export const getUnixTime = () => Date.now() / 1000;

/** Create an element from a "tag.class" selector, with the truthy `children` appended. */
export function createElement(selector, ...children) {
  const [tag, className = ""] = selector.split(".");
  const element = Object.assign(document.createElement(tag), className && { className });
  element.append(...children.flat().filter(Boolean));
  return element;
}

/** Set the text of `element` only if it differs, because a screen reader announces every write. */
export function updateText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Replace the children of `element` only if they differ, because replacing them clears the selection. */
export function updateChildren(element, children) {
  if (element.innerHTML !== children.map((child) => child.outerHTML).join("")) element.replaceChildren(...children);
}

/** Format the Unix time `seconds` as a local time, with the date unless it is today. */
export function formatTimestamp(seconds) {
  const date = new Date(seconds * 1000);
  const day =
    date.toDateString() === new Date().toDateString() ? {} : { weekday: "short", day: "numeric", month: "short" };
  return date.toLocaleString([], { ...day, hour: "numeric", minute: "2-digit" });
}
