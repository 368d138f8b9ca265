// Renders the three tab panels: this machine's readings, the fleet's hosts, and the message history.

import { updateChildren, getElement, createElement, formatTimestamp, getUnixTime, updateText } from "/dom.js";

export const SIGNAL_LABELS = {
  memory: "Memory",
  cpu: "CPU",
  disk: "Disk",
  load: "Load",
  uptime: "Uptime",
  health: "Health",
};
// In descending order of urgency, which drawHosts sorts by.
const STATE_LABELS = {
  silent: "Silent",
  alert: "Alert",
  unknown: "Unknown",
  watchful: "Watching",
  waking: "No readings",
  calm: "Healthy",
};

/** Return the key in STATE_LABELS for one host's report, regardless of any snooze. */
export function getHostState({ readings, firing, verdict }) {
  if (!readings) return "waking";
  if (firing.includes("host")) return "silent";
  if (firing.length) return "alert";
  if (readings.some((row) => row.status === "unknown")) return "unknown";
  return verdict === "quiet" ? "watchful" : "calm";
}

function createReasonItems({ readings = [], firing = [] }) {
  if (readings.length && readings.every((row) => ["unknown", "off"].includes(row.status))) {
    return [createElement("li", "No reading came back.")];
  }
  const describeProblem = ({ signal, status, shown, limit, detail }) => {
    const name = SIGNAL_LABELS[signal];
    if (status === "high")
      return `${name} is over its limit of ${limit}: ${shown}${/^\d/.test(detail) ? "," : ""} ${detail}`;
    if (status === "failed") return `Failing: ${detail}`;
    if (status === "unknown") return `${name} cannot be read: ${detail}`;
    return firing.includes(signal) && `${name} is better, at ${shown}, but its alert has not cleared yet`;
  };
  return readings
    .map(describeProblem)
    .filter(Boolean)
    .map((text) => createElement("li", text));
}

function createTile(row) {
  const hasThreshold = row.threshold != null;
  const scaleMaximum = row.signal === "load" ? Math.max(row.threshold / 0.75, 0.01) : 100;
  const toCssPercent = (value) => `${Math.min((100 * value) / scaleMaximum, 100)}%`;
  const bar = createElement(row.signal === "uptime" ? "span.bar none" : "span.bar", createElement("i"));
  bar.style.setProperty(
    "--filled",
    hasThreshold ? toCssPercent(row.value ?? 0) : ["ok", "failed"].includes(row.status) ? "100%" : "0",
  );
  if (hasThreshold && row.status !== "off")
    bar.appendChild(createElement("b")).style.setProperty("--limit", toCssPercent(row.threshold));
  const notes = { off: "not watched", unknown: "unknown", failed: "see why below" };
  const item = createElement(
    "li",
    createElement("span.name", SIGNAL_LABELS[row.signal]),
    createElement(
      "span.value",
      row.shown,
      row.signal === "load" && row.value != null && createElement("small", " per core"),
    ),
    bar,
    createElement("span.note", row.note ?? notes[row.status] ?? (hasThreshold ? `limit ${row.limit}` : row.detail)),
  );
  item.dataset.status = row.status;
  item.title = row.detail;
  return item;
}

const createPlaceholderRows = (note) =>
  Object.keys(SIGNAL_LABELS).map((signal) => ({ signal, status: "off", shown: "…", detail: "", note }));

// Each host's element is reused, so that it stays expanded and focused while its readings change.
const hostElements = new Map();

function drawHost(name, host) {
  if (!hostElements.has(name)) {
    const summary = createElement(
      "summary",
      createElement("b", name),
      createElement("span.state"),
      createElement("ul.reasons"),
    );
    hostElements.set(name, createElement("details.host", summary, createElement("ul.tiles")));
  }
  const element = hostElements.get(name);
  const state = (element.dataset.state = getHostState(host));
  const snoozed = host.snoozed_until > getUnixTime() ? `, snoozed until ${formatTimestamp(host.snoozed_until)}` : "";
  updateText(element.querySelector(".state"), STATE_LABELS[state] + snoozed);
  updateChildren(element.querySelector(".reasons"), createReasonItems(host));
  updateChildren(
    element.querySelector(".tiles"),
    (host.readings ?? createPlaceholderRows("waiting")).map((row) =>
      createTile(row.status === "failed" ? { ...row, note: "see why above" } : row),
    ),
  );
  return element;
}

function drawHosts(hosts) {
  const getUrgencyRank = (host) => Object.keys(STATE_LABELS).indexOf(getHostState(host));
  const sorted = Object.entries(hosts).sort(
    ([firstName, first], [secondName, second]) =>
      getUrgencyRank(first) - getUrgencyRank(second) || firstName.localeCompare(secondName, [], { numeric: true }),
  );
  for (const name of hostElements.keys()) if (!Object.hasOwn(hosts, name)) hostElements.delete(name);
  const elements = sorted.map(([name, host]) => drawHost(name, host));
  const { children } = getElement("hosts");
  if (children.length !== elements.length || elements.some((element, index) => element !== children[index])) {
    getElement("hosts").replaceChildren(...elements);
  }
  updateText(getElement("hosts-tab"), `Hosts (${sorted.length})`);
  getElement("hosts-tab").hidden = !sorted.length;
  if (!sorted.length && !getElement("hosts").hidden) selectTab(getElement("tabs").firstElementChild);
}

function createHistoryEntry({ time, verdict, text, details, snoozed }) {
  const kind = createElement("b", verdict === "alert" ? "Alert" : "Recovered");
  const header = createElement(
    "header",
    kind,
    createElement("time", formatTimestamp(time)),
    snoozed && "during a snooze",
  );
  const article = createElement(
    "article",
    header,
    createElement("p", text),
    createElement(
      "ul.reasons",
      details.map((line) => createElement("li", line)),
    ),
  );
  article.dataset.verdict = verdict;
  return article;
}

/** Render all panels from `view`. Without `hasFreshReadings`, placeholders replace the stale readings. */
export function drawPanels(view, hasFreshReadings) {
  const localHost = hasFreshReadings ? view : {};
  updateChildren(
    getElement("readings"),
    (localHost.readings ?? createPlaceholderRows(hasFreshReadings ? "waiting" : "no reading")).map(createTile),
  );
  updateChildren(getElement("reasons"), createReasonItems(localHost));
  drawHosts(hasFreshReadings ? view.hosts : Object.fromEntries(Object.keys(view.hosts).map((name) => [name, {}])));
  const entries = view.history.toReversed().map(createHistoryEntry);
  updateChildren(getElement("history"), entries.length ? entries : [createElement("p", "I have said nothing yet.")]);
}

function selectTab(selectedTab) {
  for (const tab of getElement("tabs").children) {
    tab.ariaSelected = tab === selectedTab;
    getElement(tab.getAttribute("aria-controls")).hidden = tab !== selectedTab;
  }
}

for (const tab of getElement("tabs").children) tab.onclick = () => selectTab(tab);
