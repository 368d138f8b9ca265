// Plays a message's audio with the Web Audio API if the browser's autoplay policy allows it, and animates
// the mouth from the audio's RMS loudness, also when the system's player plays it instead.

const FRAME_SECONDS = 0.04;
const context = new AudioContext();
let currentSound = null;

// A browser suspends audio until the first click or key press.
for (const gesture of ["pointerdown", "keydown"]) addEventListener(gesture, () => context.resume());

export const canPlayAudio = () => context.state === "running";

/** Post `body` as JSON to `path` and return the parsed response. Throws on an error status. */
export async function postJson(path, body) {
  const response = await fetch(path, { method: "POST", body: JSON.stringify(body) });
  const responseBody = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(responseBody.problem ?? `status ${response.status}.`);
  return responseBody;
}

/** React to the view's `sound`: claim a new offer, stop if `muted`, or animate the system's playback. */
export function handleSoundUpdate(sound, muted) {
  if (sound?.status === "offered" && sound.id !== currentSound?.id) {
    currentSound = { id: sound.id, buffer: loadAudioBuffer(sound.id) };
    tryPlayback(currentSound);
  }
  if (!currentSound || sound?.id !== currentSound.id) return;
  if (muted) currentSound.source?.stop();
  if (sound.status === "system") {
    currentSound.mouthAnimation ??= currentSound.buffer.then(
      (buffer) => buffer && animateMouth(buffer, () => performance.now() / 1000),
    );
  }
  if (sound.status === "failed") currentSound.mouthAnimation?.then((stop) => stop?.());
}

async function loadAudioBuffer(id) {
  try {
    return await context.decodeAudioData(await (await fetch(`/sound/${id}`)).arrayBuffer());
  } catch {
    return null;
  }
}

/** Ask the server for the right to play `sound`, which only one page gets, and play it if granted. */
async function tryPlayback(sound) {
  const path = `/sound/${sound.id}`;
  const buffer = await sound.buffer;
  // While autoplay is blocked, resume() neither rejects nor resolves.
  await Promise.race([context.resume(), new Promise((resolve) => setTimeout(resolve, 500))]);
  if (!buffer || context.state !== "running") return postJson(path, { status: "blocked" });
  if (!(await postJson(path, { status: "playing" })).accepted) return;

  sound.source = new AudioBufferSourceNode(context, { buffer });
  sound.source.connect(context.destination);
  const stopAnimation = animateMouth(buffer, () => context.currentTime);
  sound.source.onended = () => {
    stopAnimation();
    postJson(path, { status: "ended" });
  };
  sound.source.start();
}

/** Animate the mouth for `buffer`, timed by `clock` in seconds. Returns a function that stops it. */
function animateMouth(buffer, clock) {
  const samples = buffer.getChannelData(0);
  const samplesPerFrame = Math.round(FRAME_SECONDS * buffer.sampleRate);
  const loudness = [];
  for (let offset = 0; offset < samples.length; offset += samplesPerFrame) {
    loudness.push(
      Math.sqrt(
        samples.subarray(offset, offset + samplesPerFrame).reduce((sum, sample) => sum + sample * sample, 0) /
          samplesPerFrame,
      ),
    );
  }
  const maxLoudness = Math.max(...loudness, 0.01);
  const startedAt = clock();
  const mouth = document.getElementById("mouth");
  const stop = () => {
    clearInterval(timer);
    document.body.classList.remove("speaking");
  };
  const timer = setInterval(() => {
    const level = loudness[Math.floor((clock() - startedAt) / FRAME_SECONDS)];
    if (level === undefined) return stop();
    document.body.classList.add("speaking");
    mouth.style.setProperty("--open", (level / maxLoudness).toFixed(2));
  }, FRAME_SECONDS * 1000);
  return stop;
}
