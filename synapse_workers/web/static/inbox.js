// The inbox view: the pending approvals that the caller can answer, from all workflows.

import { renderApproval } from "./approval.js";
import { formatCount, h, joinParts } from "./dom.js";
import { buildHref } from "./router.js";
import { formatLabels } from "./run-list.js";

/** Render the title and the number of approvals for the caller. `inbox` is null while it is loading. */
export function renderInboxHeader(inbox, { user }) {
  const hiddenCount = inbox && inbox.count - inbox.waiting.length;
  const recipient = user?.name ?? "a person";
  const summary = inbox?.count
    ? `${formatCount(inbox.count, "question")} for ${recipient}, the earliest deadline first.`
    : `Nothing waits for ${recipient}.`;
  return h(
    "div",
    h("h1", "Inbox"),
    inbox &&
      h(
        "p.muted",
        summary,
        hiddenCount > 0 && ` The other ${hiddenCount.toLocaleString("en")} appear as these are answered.`,
      ),
  );
}

/**
 * Render an approval card, with a link to its run, for each entry of an inbox page. See `renderApproval` for
 * `actions`.
 */
export const renderInbox = ({ waiting }, actions) =>
  waiting.map((approval) => {
    const { run_id: run, workflow, step } = approval;
    const origin = h(
      "a",
      { href: buildHref({ workflow, run, view: null }) },
      joinParts(`${workflow} ${run.slice(0, 8)}`, ...formatLabels(approval)),
    );
    return renderApproval(run, step, actions, h("p", origin));
  });
