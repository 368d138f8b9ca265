// Renders a workflow as an SVG graph, with the path that a run took and markers for the checker's findings. A box's
// `frameHeight` is the height of its rectangle, and its `height` also includes the space for a self-loop.

import { svg, truncate } from "./dom.js";
import { layOutGraph } from "./graph-layout.js";
import { isCompletedWithSetbacks } from "./run-status.js";

const KIND_LABELS = { symbolic: "rules", llm: "model", solve: "solver", aggregate: "window", workflow: "child" };
const STATUS_ICONS = {
  completed: "✓",
  failed: "✕",
  waiting: "…",
  queued: "…",
  halted: "‖",
  cancelled: "–",
  setback: "✕",
  running: "●",
};

/** In order of display priority. */
const ACTIVE_STATUSES = ["running", "waiting", "queued", "halted"];
const LINE_HEIGHT = 15;
const MAX_NAME_LINE_LENGTH = 15;
const MARGIN = 14;

const measuringContext = document.createElement("canvas").getContext("2d");

function measureTextWidth(lines, font) {
  measuringContext.font = `${font} ${getComputedStyle(document.body).fontFamily}`;
  return Math.max(0, ...lines.map((line) => measuringContext.measureText(line).width));
}

/**
 * Lay out and render a workflow's graph.
 * @param {object} graph The workflow's roles and routes.
 * @param {object | undefined} trace The run to overlay, if any.
 * @param {object[]} findings The checker's findings, which are marked on their roles.
 * @param {Function} onSelectRole Called with the name of the role that was clicked.
 * @returns {SVGElement}
 */
export function renderGraph(graph, trace, findings, onSelectRole) {
  const createTerminalBox = (name, width) => ({ name, width, height: 26, frameHeight: 26 });
  const roles = graph.roles.map((role) => createRoleBox(role, trace));
  const boxes = [createTerminalBox("start", 52), ...roles, createTerminalBox("complete", 78)];
  const edges = buildEdges(graph.routes, new Map(boxes.map((box) => [box.name, box])), trace);
  const [loops, otherEdges] = [true, false].map((isLoop) => edges.filter((edge) => (edge.from === edge.to) === isLoop));
  for (const loop of loops) loop.from.height += 2 * (loop.height + 16);
  const size = layOutGraph(boxes, otherEdges);
  const [width, height] = [size.width + 2 * MARGIN, size.height + 2 * MARGIN];

  const endTone =
    trace?.run.status === "completed" && (isCompletedWithSetbacks(trace.run, trace.setbacks) ? "setback" : "completed");
  return svg(
    "svg",
    { viewBox: `${-MARGIN} ${-MARGIN} ${width} ${height}` },
    edges.toSorted((a, b) => a.taken - b.taken).map(renderEdge),
    renderTerminal(boxes[0], trace && "completed"),
    roles.map((box) =>
      renderRole(
        box,
        findings.filter((finding) => finding.role === box.name),
        onSelectRole,
      ),
    ),
    renderTerminal(boxes.at(-1), endTone),
  );
}

/**
 * Return the name of the role to scroll to. With a `trace`, that is the role of an active step, or else of the last
 * setback or the last step. Without one, it is the role of the most severe of `findings`.
 */
export function findFocusRole(trace, findings) {
  const roleFindings = findings.filter((finding) => finding.role);
  if (!trace) return (roleFindings.find((finding) => finding.severity === "error") ?? roleFindings[0])?.role;
  const active = trace.run.status !== "failed" && trace.links.find((link) => ACTIVE_STATUSES.includes(link.status));
  return (active || trace.setbacks.at(-1) || trace.run.steps.at(-1))?.role;
}

function createRoleBox(role, trace) {
  const lines = [""];
  for (const label of role.name.match(/[^_-]+[_-]*|[_-]+/g)) {
    if (lines.at(-1) && lines.at(-1).length + label.length > MAX_NAME_LINE_LENGTH) lines.push("");
    lines[lines.length - 1] += label;
  }
  const visits = (trace?.links ?? []).filter((link) => link.role === role.name && !link.input);
  const setbacks = trace?.setbacks.filter((setback) => setback.role === role.name) ?? [];
  const setback = setbacks.find(({ outcome }) => outcome === "failed") ?? setbacks[0];
  const active = ACTIVE_STATUSES.find((candidate) => visits.some((link) => link.status === candidate));
  const showsSetback = setback && (!active || active === "halted");
  const status = showsSetback
    ? setback.outcome === "failed"
      ? "failed"
      : "setback"
    : (active ?? visits.at(-1)?.status);
  const label = showsSetback ? `${setback.item == null ? "" : `item ${setback.item} `}${setback.outcome}` : status;
  const note = showsSetback ? label : [KIND_LABELS[role.kind] ?? role.kind, ...role.notes].join(" · ");
  const width =
    Math.max(
      measureTextWidth(lines, "600 12.5px"),
      measureTextWidth([note], showsSetback ? "600 11px" : "11px") + 12,
      48,
    ) + 24;
  const frameHeight = (lines.length + 1) * LINE_HEIGHT + 12;
  return {
    ...role,
    lines,
    note,
    status,
    statusLabel: label,
    visits: visits.length,
    width,
    height: frameHeight,
    frameHeight,
  };
}

/** Merge all `routes` that have the same source and target into one edge. */
function buildEdges(routes, boxes, trace) {
  const hasChildSetback = (role) => trace.setbacks.some((setback) => setback.child && setback.role === role);
  const drawableRoutes = routes.filter((route) => boxes.has(route.source) && boxes.has(route.target));
  return [...Map.groupBy(drawableRoutes, (route) => `${route.source} ${route.target}`).values()].map((group) => {
    const { source, target } = group[0];
    const traversals = (trace?.links ?? []).filter((link) => link.role === source && link.targets.includes(target));
    const outcomes = traversals.map(({ number }) => trace.run.steps.find((step) => step.number === number)?.outcome);
    const prefix = group.some((route) => !route.when) ? "or " : "";
    const isTaken = (when) =>
      when === "*"
        ? outcomes.some((outcome) => !group.some((route) => route.exceptional && route.when === outcome))
        : outcomes.includes(when);
    const labels = group
      .filter((route) => route.when)
      .map(({ when }) => ({ text: prefix + truncate(when, 24), taken: isTaken(when) }));
    return {
      from: boxes.get(source),
      to: boxes.get(target),
      labels,
      taken: Boolean(trace) && (source === "start" || traversals.length > 0),
      setback:
        outcomes.some((outcome) => boxes.get(source).setbacks.includes(outcome)) ||
        (traversals.length > 0 && hasChildSetback(source)),
      exceptional: group.every((route) => route.exceptional),
      width: measureTextWidth(
        labels.map((label) => label.text),
        "600 11px",
      ),
      height: labels.length * 13 + 6,
    };
  });
}

/**
 * Return where the edge to `neighbor` attaches to `box`. Ports are sorted by their neighbors' y, so that edges do
 * not cross at the box.
 */
function getPortPosition(box, side, neighbor) {
  const neighbors = box[side].toSorted((a, b) => a.y - b.y);
  const spacing = Math.min(12, (box.frameHeight - 14) / neighbors.length);
  const x = box.x + (side === "left" ? -box.width : box.width) / 2;
  return [x, box.y + (neighbors.indexOf(neighbor) - (neighbors.length - 1) / 2) * spacing];
}

function computeEdgeGeometry({ from, to, points, reversed, label, height }) {
  if (from === to) {
    const [x, y] = [from.x, from.y - from.frameHeight / 2];
    const path = `M${x + 16} ${y}C${x + 16} ${y - 22} ${x - 16} ${y - 26} ${x - 16} ${y - 5}`;
    return { path, arrowTransform: `translate(${x - 16} ${y}) rotate(90)`, label: { x, y: y - 18 - height / 2 } };
  }
  const [first, last] = [points[0], points.at(-1)];
  const [start, end] = [getPortPosition(first, "right", points[1]), getPortPosition(last, "left", points.at(-2))];
  // An edge is horizontal within a column and curves between columns. A column of zero width gets no waypoints, which
  // leaves more space for the curve.
  const waypoints = [
    start,
    ...points.slice(1, -1).flatMap(({ x, y, width }) =>
      width
        ? [
            [x - width / 2, y],
            [x + width / 2, y],
          ]
        : [],
    ),
    [end[0] - (reversed ? 0 : 6), end[1]],
  ];
  const curves = waypoints.slice(1).map(([x, y], index) => {
    const middle = (waypoints[index][0] + x) / 2;
    return `C${middle} ${waypoints[index][1]} ${middle} ${y} ${x} ${y}`;
  });
  const arrowTransform = reversed ? `translate(${start}) rotate(180)` : `translate(${end})`;
  return { path: `M${start}${curves.join("")}`, arrowTransform, label };
}

function renderEdge(edge) {
  const { path, arrowTransform, label } = computeEdgeGeometry(edge);
  const [width, height] = [edge.width + 4, edge.height - 4];
  const labelBackground = { x: label.x - width / 2, y: label.y - height / 2, width, height };
  const classNames = ["taken", "exceptional", "reversed", "setback"].filter((className) => edge[className]);
  return svg(
    ["g.route", ...classNames].join("."),
    { "data-key": `${edge.from.name} ${edge.to.name}`, "data-route": `${edge.from.name} -> ${edge.to.name}` },
    svg("path.line", { d: path }),
    svg("path.tip", { d: "M0 0l-7-3.5v7z", transform: arrowTransform }),
    edge.labels.length > 0 && svg("rect", labelBackground),
    edge.labels.map(({ text, taken }, index) => {
      const y = label.y + (index - (edge.labels.length - 1) / 2) * 13;
      return svg(`text.${taken ? "taken" : ""}`, { x: label.x, y }, text);
    }),
  );
}

const renderFrame = ({ width, frameHeight }, rx) =>
  svg("rect", { x: -width / 2, y: -frameHeight / 2, width, height: frameHeight, rx });

const renderTerminal = (box, tone) =>
  svg(
    `g.terminal.${tone || ""}`,
    { transform: `translate(${box.x} ${box.y})` },
    renderFrame(box, 13),
    svg("text", box.name),
  );

function renderRole(box, findings, onSelectRole) {
  const [left, top] = [-box.width / 2, -box.frameHeight / 2];
  const getBaseline = (index) => top + 14 + index * LINE_HEIGHT;
  const renderMarker = (kind, x, text) =>
    svg(`g.mark.${kind}`, { transform: `translate(${x} ${top + 2})` }, svg("circle", { r: 8 }), svg("text", text));
  const severity = findings.some((finding) => finding.severity === "error") ? "error" : "warning";
  return svg(
    `g.role.${box.status ?? ""}`,
    {
      transform: `translate(${box.x} ${box.y})`,
      "data-name": box.name,
      role: "button",
      tabindex: 0,
      "aria-label": [box.name, box.statusLabel, findings.length && `has ${severity}s`].filter(Boolean).join(", "),
      click: () => onSelectRole(box.name),
      keydown: (event) => event.key === "Enter" && onSelectRole(box.name),
    },
    svg("title", [box.name, box.description, ...findings.map((finding) => finding.message)].filter(Boolean).join("\n")),
    renderFrame(box, 8),
    box.lines.map((line, index) => svg("text.name", { x: left + 12, y: getBaseline(index) }, line)),
    svg(`circle.pool.${box.pool}`, { cx: left + 15.5, cy: getBaseline(box.lines.length), r: 3.5 }),
    svg("text.note", { x: left + 24, y: getBaseline(box.lines.length) }, box.note),
    box.status && renderMarker(box.status, -left - 3, box.visits > 1 ? box.visits : STATUS_ICONS[box.status]),
    findings.length > 0 && renderMarker(severity, left + 3, "!"),
  );
}
