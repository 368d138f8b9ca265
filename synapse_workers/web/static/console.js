// The console's entry point. It holds the application state, polls the API, and renders each region of the page.

import { getJson, postIdempotent, tokenStore } from "./api.js";
import { findApprovalCard } from "./approval.js";
import { $, formatCount, h, renderBadge, renderIfChanged } from "./dom.js";
import { renderFindings } from "./findings.js";
import { formatFleetSummary, renderFleetNotices } from "./fleet-notices.js";
import { findFocusRole, renderGraph } from "./graph.js";
import { renderInbox, renderInboxHeader } from "./inbox.js";
import { openRunForm } from "./new-run-form.js";
import { getPauses, renderPauseButton, renderPauses } from "./pauses.js";
import { buildHref, getRoute, navigateTo } from "./router.js";
import { NO_FILTERS, renderFilters } from "./run-filters.js";
import { getWaitingSteps, renderCallouts, renderRunHeader } from "./run-header.js";
import { buildRunListUrl, renderRunList } from "./run-list.js";
import { isOpen } from "./run-status.js";
import { RunWatcher } from "./run-watcher.js";
import { updateTimeline } from "./timeline.js";
import { updateViewport } from "./viewport.js";
import { renderBufferedSignals } from "./waits.js";

const POLL_INTERVAL_MS = 1500;
const INBOX_PAGE_SIZE = 20;
const DOUBLE_CLICK_MS = 500;

let caller = null;
let workflows = null;
let workflow = null;
let watcher = null;
let pollCount = 0;
let currentPage = null;
let fleetStatus = null;
let inbox = null;

/**
 * The last failed action: its message, the approval card to show it in, and the state key at the time. It is cleared
 * when the state key changes.
 */
let actionError = null;
const reportsByVersion = new Map();

/** Return a string that changes when `run` makes progress or, without a run, when the route or the pauses change. */
const getStateKey = (run) =>
  JSON.stringify(
    run ? [run.run_id, run.status, run.ended, getWaitingSteps(run)] : [location.hash, fleetStatus?.paused],
  );
const isInboxView = () => getRoute().view === "inbox";
const canStartRun = () => caller.can.includes("start") && workflow?.startable;

function applyRoute() {
  if (!getRoute().workflow) history.replaceState(null, "", buildHref({ workflow: workflows[0].name }));
  const { workflow: name, run } = getRoute();
  workflow = workflows.find((candidate) => candidate.name === name);
  const runId = workflow && !isInboxView() && run && encodeURIComponent(run);
  if (watcher?.runId !== runId) {
    watcher?.stop();
    watcher = runId ? new RunWatcher(runId, renderPage) : null;
  }
  $("workflow").value = name;
  renderPage();
}

async function pollServer() {
  try {
    if (!workflows) {
      [caller, workflows] = await Promise.all([getJson("api/me"), getJson("api/workflows")]);
      $("workflow").replaceChildren(...workflows.map(({ name }) => h("option", name)));
      [$("console").hidden, $("unlock").hidden] = [false, true];
      applyRoute();
    }
    if (workflow) loadCheckReport(workflow);
    const [listUrl, pollNumber, limit] = [buildRunListUrl(workflows), ++pollCount, isInboxView() ? INBOX_PAGE_SIZE : 0];
    const requests = [
      workflow && getJson(listUrl).catch(handleInvalidFilter),
      getJson("api/status"),
      getJson(`api/inbox?limit=${limit}`),
    ];
    const [runPage, status, inboxPage] = await Promise.all(requests);
    if (!workflows || pollNumber !== pollCount) return;
    [currentPage, fleetStatus, inbox] = [runPage && { ...runPage, url: listUrl }, status, { ...inboxPage, limit }];
    const workerCount = getServingWorkers().length;
    if (workerCount || !workflow) setFleetBadge("completed", formatFleetSummary(workerCount, status.memory));
    else setFleetBadge("waiting", `No worker serves ${workflow.name}, so its runs will wait`);
    // Some state changes emit no event, and another client may retry a failed run.
    const run = watcher?.trace?.run;
    const listedRun = currentPage?.runs.find((other) => other.run_id === run?.run_id);
    if (
      watcher?.error ||
      (run && (isOpen(run) || (listedRun ? listedRun.ended !== run.ended : run.status === "failed")))
    )
      watcher.refresh();
    renderPage();
  } catch (error) {
    // Reload the workflows on the next poll, because a restarted server may serve different ones.
    if ([0, 401, 403, 404].includes(error.status)) workflows = null;
    if (error.status === 401) showTokenForm(tokenStore.get() && "That token is wrong.");
    else if (error.status === 403) showTokenForm(error.message);
    else setFleetBadge("failed", error.message);
  }
}

function handleInvalidFilter(error) {
  if (error.status !== 422) throw error;
  return { runs: [], error: error.message };
}

const getServingWorkers = () =>
  fleetStatus?.workers.filter((worker) => !workflow || worker.workflows.includes(workflow.name)) ?? [];

function setFleetBadge(status, text) {
  renderIfChanged($("fleet"), text, () => text && renderBadge(status, text));
}

/** Store the token of a sign-in link, `#token=TOKEN`, and remove it from the address and the history entry. */
function consumeSignInLink() {
  const token = location.hash.match(/^#token=(.*)/)?.[1];
  if (token === undefined) return;
  tokenStore.set(token);
  history.replaceState(null, "", location.pathname + location.search);
  // The new token may belong to another caller, so the next poll must load the caller again.
  workflows = null;
}

function showTokenForm(errorMessage) {
  [$("console").hidden, $("unlock").hidden, $("caller").hidden] = [true, false, true];
  watcher?.stop();
  watcher = null;
  setFleetBadge();
  $("unlock-problem").textContent = errorMessage;
  $("token").focus();
}

async function loadCheckReport({ name, version }) {
  if (reportsByVersion.has(version)) return;
  reportsByVersion.set(version, null);
  try {
    reportsByVersion.set(version, await getJson(`api/workflows/${name}/check`));
    renderPage();
  } catch {
    reportsByVersion.delete(version);
  }
}

function openNewRunForm(input) {
  openRunForm(workflow, input, (run) =>
    navigateTo({ ...NO_FILTERS, workflow: run.workflow, run: run.run_id, view: null }),
  );
}

/**
 * POST to `path`, then refresh. `subjectId` distinguishes this request from a later one with the same path and body.
 * An error is shown in the approval card `cardKey`, or else at the top of the page.
 */
async function performAction(path, { body, subjectId, cardKey } = {}) {
  const stateKey = getStateKey(watcher?.trace?.run);
  // Block input briefly: the second click of a double click could answer the next approval, unread.
  $("calls").inert = true;
  actionError = await postIdempotent(path, body, subjectId).then(
    () => null,
    (error) => ({ text: error.message, isOutcomeUnknown: error.isOutcomeUnknown, cardKey, stateKey }),
  );
  watcher?.refresh();
  await pollServer();
  renderPage();
  setTimeout(() => ($("calls").inert = false), DOUBLE_CLICK_MS);
}

function scrollToRole(role) {
  const elements = document.querySelectorAll(`#timeline [data-role="${role}"], #findings [data-role="${role}"]`);
  const target = [...elements].at(-1);
  target?.scrollIntoView({ block: "center" });
  target?.animate({ outline: ["2px solid var(--accent)", "2px solid transparent"] }, 1500);
}

/**
 * Return the error to show in the approval card `cardKey`, or at the top of the page if that is undefined. The error
 * moves to the top if its card is gone, because another user's answer was accepted instead.
 */
function getActionError(cardKey) {
  if (!actionError) return null;
  const isGone = actionError.cardKey && !findApprovalCard(actionError.cardKey);
  return (isGone ? !cardKey && !actionError.isOutcomeUnknown : cardKey === actionError.cardKey)
    ? actionError.text
    : null;
}

function getPageError() {
  if (!workflow) return `No workflow “${getRoute().workflow}” is served here. Choose one from the list.`;
  return getActionError() ?? (watcher?.error?.status >= 400 ? watcher.error.message : "");
}

function renderPage() {
  if (!workflows) return;
  const trace = watcher?.trace;
  const run = trace?.run;
  // Correct the route's workflow only if the route still names this run: a hashchange event may be pending.
  if (run && run.run_id === getRoute().run && run.workflow !== getRoute().workflow)
    return location.replace(buildHref({ workflow: run.workflow }));
  $("caller").hidden = !tokenStore.get();
  $("caller-name").textContent = caller.user?.name ?? "";
  $("new-run").hidden = !canStartRun();
  Object.assign($("inbox"), {
    hidden: !caller.can.includes("approve"),
    href: buildHref({ view: "inbox", run: null }),
    ariaCurrent: isInboxView(),
  });
  renderIfChanged($("inbox"), inbox?.count, () => [
    "Inbox ",
    inbox?.count > 0 && renderBadge("setback", inbox.count.toLocaleString("en")),
  ]);
  const listedPage = currentPage?.url === buildRunListUrl(workflows) ? currentPage : null;
  renderFilters(workflow, workflows, caller.can.includes("operate") && listedPage?.runs.length > 0, pollServer);
  renderRunList(listedPage);

  if (actionError?.stateKey !== getStateKey(run)) actionError = null;
  // While a run is missing or loading, show no graph. The workflow's graph would look like a run with no steps.
  const graph = watcher ? trace?.graph : !isInboxView() && workflow;
  const actions = {
    caller,
    can: caller.can,
    performAction,
    getActionError,
    runAgain: canStartRun() && (() => openNewRunForm(run.input)),
  };
  document.title = [isInboxView() && "Inbox", run?.status, graph?.name, "Synapse"].filter(Boolean).join(" · ");
  if (isInboxView()) renderInboxView(inbox?.limit ? inbox : null, actions);
  else renderHeader(graph, trace, actions);
  renderNotices(graph, run, actions);
  $("problem").textContent = getPageError();
  $("map").hidden = !graph;
  if (graph) renderGraphPanel(graph, trace);
  if (run) updateTimeline($("timeline"), trace, watcher.events, watcher.streamedTexts);
  else $("timeline").replaceChildren();
}

/** Part of the render state, so that the time left until a deadline is updated each minute. */
const getCurrentMinute = () => Math.floor(Date.now() / 60_000);

function renderInboxView(inboxPage, actions) {
  renderIfChanged($("heading"), ["inbox", inboxPage, caller], () => renderInboxHeader(inboxPage, caller));
  renderIfChanged(
    $("calls"),
    ["inbox", inboxPage, actionError, caller, getCurrentMinute()],
    () => inboxPage && renderInbox(inboxPage, actions),
  );
}

function renderHeader(graph, trace, actions) {
  const run = trace?.run;
  renderIfChanged(
    $("heading"),
    [graph?.version, run?.run_id, run?.status, run?.usage, trace?.setbacks, watcher?.events.length, caller],
    () => {
      if (run) return renderRunHeader(trace, watcher.events, actions);
      const description =
        graph &&
        h("div", h("h1", graph.name), h("p.muted", graph.description || formatCount(graph.roles.length, "role")));
      return graph && [description, caller.can.includes("operate") && renderPauseButton(graph, performAction)];
    },
  );
  const isOutdated =
    run &&
    (run.version !== workflow?.version || getServingWorkers().some(({ versions }) => !versions.includes(run.version)));
  renderIfChanged(
    $("calls"),
    [getStateKey(run), run?.error, isOutdated, actionError, caller, getCurrentMinute()],
    () => run && renderCallouts(trace, isOutdated, actions),
  );
}

function renderNotices(graph, run, actions) {
  const pauses = graph && fleetStatus && (!run || isOpen(run)) ? getPauses(graph.name, fleetStatus) : [];
  const bufferedSignals =
    graph && fleetStatus && !run ? fleetStatus.signals.filter((signal) => signal.workflow === graph.name) : [];
  const status = graph && !run && fleetStatus;
  const warnings = status && [graph.name, status.missed_ticks, status.expired_signals, status.memory];
  renderIfChanged($("notices"), [pauses, bufferedSignals, warnings, caller], () => [
    status && renderFleetNotices(graph.name, status),
    renderPauses(pauses, actions),
    renderBufferedSignals(bufferedSignals, actions),
  ]);
}

function renderGraphPanel(graph, trace) {
  const uncheckedNote =
    "This run is on the version of the workflow that is drawn here. The server was started with a different one.";
  const report =
    graph.version === workflow.version ? reportsByVersion.get(graph.version) : { uncheckedNote, findings: [] };
  const findings = report?.findings ?? [];
  renderIfChanged($("graph"), [graph.version, trace?.run.status, trace?.links, trace?.setbacks, report], () =>
    renderGraph(graph, trace, findings, scrollToRole),
  );
  renderIfChanged($("findings"), [report, caller, !trace], () =>
    renderFindings(report, canStartRun() && openNewRunForm, Boolean(trace)),
  );
  updateViewport(graph.version, trace?.run.run_id, findFocusRole(trace, findings));
}

$("new-run").onclick = () => openNewRunForm();
$("workflow").onchange = () =>
  navigateTo({ workflow: $("workflow").value, run: null, view: null, q: null, outcome: null, before: null });
$("token").oninput = () => ($("unlock-problem").textContent = "");
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  tokenStore.set($("token").value);
  pollServer();
};
$("sign-out").onclick = () => {
  sessionStorage.clear();
  location.reload();
};
addEventListener("hashchange", () => {
  consumeSignInLink();
  if (workflows) applyRoute();
  pollServer();
});
document.addEventListener("visibilitychange", () => document.hidden && watcher?.pause());

consumeSignInLink();
for (;;) {
  if (!document.hidden && $("unlock").hidden) await pollServer();
  await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
}
