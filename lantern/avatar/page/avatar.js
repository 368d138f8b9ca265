// The page's entry point. It receives the whole view from the server as server-sent events, and renders
// the mood (the avatar's overall state, which selects its colors and face), the caption and the buttons.

import { getElement, formatTimestamp, getUnixTime, updateText } from "/dom.js";
import { drawPanels, SIGNAL_LABELS, getHostState } from "/panels.js";
import { handleSoundUpdate, canPlayAudio, postJson } from "/voice.js";

// The status label and the default caption of each mood.
const MOODS = {
  waking: ["Waking up", "Taking my first readings."],
  calm: ["Healthy", "All is well."],
  glad: ["Recovered", "All is well."],
  watchful: ["Watching", "Something looks wrong. I will speak up if it lasts."],
  alert: ["Alert", "Something is still wrong."],
  unknown: ["Unknown", "I cannot take all my readings."],
  snoozed: ["Snoozed", ""],
  blind: ["Cannot see", ""],
  offline: ["Not watching", "I have no fresh readings. Is lantern still running?"],
};
const CAPTION_TTL_SECONDS = 60;
const COMMAND_ERROR_TTL_SECONDS = 10;
const SNOOZE_SECONDS = 3600;
// Three of the server's keep-alive intervals.
const CONNECTION_TIMEOUT_SECONDS = 12;

let view = { hosts: {}, history: [] };
let lastEventAt = getUnixTime();
let isSnoozePending = false;
let commandError = "";
let commandErrorAt = 0;

const isConnected = () => getUnixTime() - lastEventAt < CONNECTION_TIMEOUT_SECONDS;
const findHostsInState = (...states) =>
  Object.keys(view.hosts).filter((name) => states.includes(getHostState(view.hosts[name])));

/** Return the latest message, or null if its host was forgotten, it expired, or a later tick cleared it. */
function getCurrentCaption() {
  const { caption } = view;
  if (!caption) return null;
  const machine = caption.machine === view.machine && !view.hosts[caption.machine] ? view : view.hosts[caption.machine];
  if (!machine) return null;
  const isRecent = getUnixTime() - caption.at < CAPTION_TTL_SECONDS;
  if (caption.verdict !== "alert") return isRecent ? caption : null;
  // A caption can arrive before its tick's report.
  return machine.firing?.length || (isRecent && !(caption.decided_at <= machine.at)) ? caption : null;
}

function getMood(caption) {
  if (!isConnected()) return "offline";
  if (view.blind) return "blind";
  if (view.snoozed_until > getUnixTime()) return "snoozed";
  const localState = getHostState(view);
  if (localState === "alert" || findHostsInState("alert", "silent").length || caption?.verdict === "alert")
    return "alert";
  if (localState !== "calm") return localState;
  return ["unknown", "watchful"].find((state) => findHostsInState(state).length) ?? (caption ? "glad" : "calm");
}

function getCaptionText(mood, caption) {
  if (mood === "blind") return [`I cannot keep watch, because ${view.blind.cause}.`, [view.blind.detail]];
  if (mood === "snoozed") return [`I will keep quiet until ${formatTimestamp(view.snoozed_until)}.`, []];
  const affectedHosts = findHostsInState(
    ...({ alert: ["alert", "silent"], unknown: [mood], watchful: [mood] }[mood] ?? []),
  );
  const listedHosts =
    affectedHosts.length > 5 ? [...affectedHosts.slice(0, 4), `${affectedHosts.length - 4} more`] : affectedHosts;
  const hostLines = listedHosts.length ? [`${mood === "alert" ? "Alerts on" : "See"} ${listedHosts.join(", ")}`] : [];
  if (caption && ["glad", "alert"].includes(mood)) return [caption.text, [...caption.details, ...hostLines]];
  if (mood !== "alert") return [MOODS[mood][1], hostLines];
  return [
    `Needs attention: ${[...(view.firing ?? []).map((signal) => SIGNAL_LABELS[signal]), ...listedHosts].join(", ")}.`,
    [],
  ];
}

function describeSoundProblem() {
  if (view.muted || view.sound?.status !== "failed") return "";
  // The page can replace a missing audio player, but not a missing speech synthesizer.
  return (
    view.sound.problem +
    (view.sound.had_wav && !canPlayAudio() ? " Click here, and this page will play the next one." : "")
  );
}

function updateButton(button, isPressed, label, isBusy) {
  button.setAttribute("aria-pressed", isPressed);
  button.disabled = isBusy || !isConnected();
  updateText(button.querySelector("span"), label);
}

function drawPage() {
  const caption = getCurrentCaption();
  const mood = getMood(caption);
  const [text, details] = getCaptionText(mood, caption);
  const snoozed = view.snoozed_until > getUnixTime();
  document.body.dataset.mood = mood;
  document.title = mood === "calm" ? "Lantern" : `Lantern: ${MOODS[mood][0]}`;
  updateText(getElement("machine"), view.machine ?? "Lantern");
  updateText(getElement("status"), MOODS[mood][0]);
  updateText(getElement("caption"), text);
  updateText(getElement("details"), details.join("\n"));
  updateText(getElement("notice"), [commandError, describeSoundProblem()].filter(Boolean).join("\n"));
  drawPanels(view, !["blind", "offline"].includes(mood));
  updateButton(getElement("mute"), Boolean(view.muted), view.muted ? "Muted" : "Mute", false);
  updateButton(
    getElement("snooze"),
    snoozed,
    isSnoozePending ? "One moment…" : snoozed ? "Wake" : "Snooze 1 h",
    isSnoozePending,
  );
}

async function sendCommand(verb, path, body) {
  commandError = await postJson(path, body).then(
    () => "",
    (error) => `I could not ${verb}: ${error.message}`,
  );
  commandErrorAt = getUnixTime();
}

getElement("mute").onclick = () => sendCommand("change the sound", "/mute", { muted: !view.muted }).then(drawPage);
getElement("snooze").onclick = async () => {
  const [verb, seconds] = view.snoozed_until > getUnixTime() ? ["wake", 0] : ["snooze", SNOOZE_SECONDS];
  isSnoozePending = true;
  drawPage();
  await sendCommand(verb, "/snooze", { seconds });
  isSnoozePending = false;
  drawPage();
};

const events = new EventSource("/events");
events.onmessage = (event) => {
  const nextView = JSON.parse(event.data);
  // Clear the error once readings arrive again.
  if (!nextView.blind && (view.blind || nextView.at > commandErrorAt + COMMAND_ERROR_TTL_SECONDS)) commandError = "";
  [view, lastEventAt] = [nextView, getUnixTime()];
  drawPage();
  handleSoundUpdate(view.sound, view.muted);
};
events.addEventListener("pulse", () => (lastEventAt = getUnixTime()));
events.onerror = () => {
  lastEventAt = 0;
  drawPage();
};
setInterval(drawPage, 2000);
