// The modal confirmation dialog. The page has one such element, which all callers share.

import { $, h, setContent } from "./dom.js";

let currentGeneration = 0;

/**
 * Open the dialog.
 * @param {object} initialContent `title`, `body`, `cancelLabel`, `confirmLabel`, and the confirm button's `tone` (a
 *   CSS class) and `click` handler. Without `click`, the button is disabled.
 * @returns {Function} Replaces the dialog's content. It does nothing once another caller has reopened the dialog.
 */
export function openDialog(initialContent) {
  const generation = ++currentGeneration;
  const render = ({ title, body, cancelLabel = "Close", confirmLabel, tone = "primary", click }) => {
    if (generation !== currentGeneration) return;
    setContent($("confirm"), [
      h("h1", { id: "confirm-title" }, title),
      h("div.body", body),
      h(
        "div.row",
        h("button", { autofocus: true, click: closeDialog }, cancelLabel),
        confirmLabel && h(`button.${tone}`, { disabled: !click || null, click }, confirmLabel),
      ),
    ]);
  };
  $("confirm").replaceChildren();
  render(initialContent);
  $("confirm").showModal();
  return render;
}

/** Close the dialog without confirming. */
export const closeDialog = () => $("confirm").close();

/** Open the dialog with `content` (see `openDialog`). If the user confirms, call `onConfirm` and close it. */
export const requestConfirmation = (content, onConfirm) =>
  openDialog({
    ...content,
    click: () => {
      onConfirm();
      closeDialog();
    },
  });
