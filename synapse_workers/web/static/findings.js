// Renders the report of `synapse check`: findings, guarantees and counterexamples. The report is about the workflow
// and not about one run, so it is never styled as a run's success.

import { formatCount, formatInlineJson, h, joinParts, renderBadge, truncate } from "./dom.js";
import { renderCollapsible } from "./values.js";
import { centerOnRole } from "./viewport.js";

const GUARANTEE_BADGES = {
  broken: ["error", "broken"],
  not_proved: ["warning", "not proved"],
  proved: ["completed", "proved"],
};

/**
 * Render a check report.
 * @param {object | null} report The report, or null while it is loading.
 * @param {Function | false} onTryInput Opens the new-run form with an input. False if the caller cannot start runs.
 * @param {boolean} isRunView Whether a run is displayed. The report is then collapsed to one line.
 */
export function renderFindings(report, onTryInput, isRunView) {
  if (!report) return !isRunView && h("p.muted", "Checking the workflow…");
  if (report.uncheckedNote) return h("p.muted", report.uncheckedNote);
  const { guarantees = [] } = report;
  // A violated guarantee is also reported as a finding on the same line. List it only once.
  const findings = report.findings.filter(
    ({ line }) => !line || !guarantees.some((guarantee) => guarantee.line === line),
  );
  const byStatus = Object.keys(GUARANTEE_BADGES).map((status) => [
    status,
    guarantees.filter((item) => item.status === status),
  ]);
  const renderLists = () => [
    guarantees.length > 0 &&
      h(
        "ul",
        { "aria-label": "Guarantees" },
        byStatus.map(([, group]) => group.map((item) => renderGuarantee(item, onTryInput))),
      ),
    findings.length > 0 &&
      h(
        "ul",
        { "aria-label": "Findings" },
        findings.map((item) => renderFinding(item, onTryInput)),
      ),
  ];
  if (!isRunView)
    return [
      report.proved && h("p.muted", h("code", "synapse check"), " proved the workflow's rules and routes."),
      renderLists(),
    ];
  const summary = joinParts(
    ...byStatus.map(
      ([status, group]) => group.length && `${formatCount(group.length, "guarantee")} ${GUARANTEE_BADGES[status][1]}`,
    ),
    ...[...Map.groupBy(findings, ({ severity }) => severity)].map(([severity, group]) =>
      formatCount(group.length, severity),
    ),
  );
  return summary && renderCollapsible("findings", h("span.muted", `The workflow as a whole: ${summary}`), renderLists);
}

const renderFinding = (finding, onTryInput) =>
  renderEntry(finding, renderBadge(finding.severity), finding.role, onTryInput, [
    finding.message,
    h("span.muted", ` ${finding.code}`, finding.line && `, ${finding.file}:${finding.line}`),
    finding.example && h("pre", JSON.stringify(finding.example)),
    finding.path?.length > 1 &&
      renderCollapsible(`path ${finding.message}`, h("span.muted", "The way there"), () =>
        renderCounterexample(finding.path),
      ),
  ]);

function renderGuarantee(verdict, onTryInput) {
  const { name, statement, status, reason, assumes, path, at } = verdict;
  return renderEntry(
    verdict,
    renderBadge(...GUARANTEE_BADGES[status]),
    path.at(-1)?.role ?? (at !== "complete" && at?.split(".")[0]),
    onTryInput,
    [
      h("b", name),
      statement !== name && h("p.muted", statement),
      reason && h("p", reason),
      path.length > 0 && renderCounterexample(path),
      assumes.length > 0 &&
        renderCollapsible(`assumes ${name}`, h("span.muted", formatCount(assumes.length, "assumption")), () =>
          assumes.map((text) => h("p", text)),
        ),
    ],
  );
}

const renderEntry = ({ input }, badge, role, onTryInput, content) =>
  h(
    "li",
    { "data-role": role || null },
    badge,
    h("div", content),
    h(
      "div.row",
      role && h("button", { click: () => centerOnRole(role) }, "Show in graph"),
      input && onTryInput && h("button", { click: () => onTryInput(input) }, "Try this input"),
    ),
  );

/** List the steps of `path`. A step's payload is shown only if it differs from the previous step's. */
function renderCounterexample(path) {
  const renderPathStep = ({ role, payload, outcome, note }, index) =>
    h(
      "li",
      h("b", role),
      (!index || formatInlineJson(payload) !== formatInlineJson(path[index - 1].payload)) && [
        " gets ",
        h("code", truncate(formatInlineJson(payload), 600)),
      ],
      note && h("span.muted", ` ${note}`),
      outcome && ` → ${outcome}`,
    );
  return h("ol.counterexample", { "aria-label": "Counterexample" }, path.map(renderPathStep));
}
