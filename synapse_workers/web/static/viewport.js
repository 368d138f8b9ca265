// Zooming and panning of the workflow graph.

import { $ } from "./dom.js";

/** Role names are unreadable below this scale, so a large graph starts zoomed in and scrolls. */
const MIN_READABLE_SCALE = 0.7;
const [MIN_SCALE, MAX_SCALE, ZOOM_FACTOR] = [0.05, 2, 1.25];

const container = $("graph");
const getSvg = () => container.querySelector("svg");
let userScale = null;
let lastView = {};

const computeFitScale = ({ width, height }) =>
  Math.min(1, (container.clientWidth - 16) / width, (parseFloat(getComputedStyle(container).maxHeight) - 12) / height);
const getCurrentScale = () => getSvg().getBoundingClientRect().width / getSvg().viewBox.baseVal.width;

function applyScale() {
  if (!getSvg() || !container.clientWidth) return;
  const box = getSvg().viewBox.baseVal;
  const scale = userScale ?? (computeFitScale(box) >= MIN_READABLE_SCALE ? computeFitScale(box) : 0.85);
  container.style.setProperty("--width", `${Math.floor(box.width * scale)}px`);
}

/** Zoom to `newScale` and keep `point` fixed. The default is the center of the container. */
function zoomTo(newScale, point) {
  const containerRect = container.getBoundingClientRect();
  const [x, y] = point ?? [containerRect.x + containerRect.width / 2, containerRect.y + containerRect.height / 2];
  const before = getSvg().getBoundingClientRect();
  userScale = Math.min(Math.max(newScale, MIN_SCALE), MAX_SCALE);
  applyScale();
  const after = getSvg().getBoundingClientRect();
  const scaleRatio = after.width / before.width;
  container.scrollBy(after.x + (x - before.x) * scaleRatio - x, after.y + (y - before.y) * scaleRatio - y);
}

/** Scroll the graph so that the box of `role`, a role's name, is in the center. */
export function centerOnRole(role) {
  const box = [...container.querySelectorAll(".role")].find((candidate) => candidate.dataset.name === role);
  if (!box) return;
  const [roleRect, containerRect] = [box, container].map((element) => element.getBoundingClientRect());
  container.scrollBy(
    roleRect.x + roleRect.width / 2 - containerRect.x - containerRect.width / 2,
    roleRect.y + roleRect.height / 2 - containerRect.y - containerRect.height / 2,
  );
}

/**
 * Apply the scale after rendering, and center `role`. It scrolls only if `version`, `runId` or `role` has changed,
 * so it does not undo the user's own scrolling.
 */
export function updateViewport(version, runId, role) {
  if (!getSvg() || !container.clientWidth) return;
  if (version !== lastView.version) userScale = null;
  applyScale();
  if (version !== lastView.version || runId !== lastView.runId)
    container.scrollTo(0, (container.scrollHeight - container.clientHeight) / 2);
  if (version !== lastView.version || runId !== lastView.runId || role !== lastView.role) centerOnRole(role);
  lastView = { version, runId, role };
}

$("zoom-in").onclick = () => zoomTo(getCurrentScale() * ZOOM_FACTOR);
$("zoom-out").onclick = () => zoomTo(getCurrentScale() / ZOOM_FACTOR);
$("zoom-fit").onclick = () => zoomTo(computeFitScale(getSvg().viewBox.baseVal));
addEventListener("resize", applyScale);
container.onwheel = (event) => {
  if (!event.ctrlKey && !event.metaKey) return;
  event.preventDefault();
  zoomTo(getCurrentScale() * ZOOM_FACTOR ** Math.max(-1, Math.min(1, -event.deltaY / 50)), [
    event.clientX,
    event.clientY,
  ]);
};
container.onpointermove = (event) => {
  if (event.buttons === 1 && event.pointerType === "mouse") container.scrollBy(-event.movementX, -event.movementY);
};
