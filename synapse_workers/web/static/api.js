// The HTTP API client. URLs are relative, so the pages also work under a reverse proxy's path prefix.

class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
    // After a network failure or a server error, the request may still have been applied.
    this.isOutcomeUnknown = status === 0 || status >= 500;
  }
}

/** Reads and writes the bearer token in sessionStorage. */
export const tokenStore = {
  get: () => sessionStorage.getItem("token") ?? "",
  // Replace all but printable ASCII: a header cannot contain other characters, and no valid token has them.
  set: (value) => sessionStorage.setItem("token", value.trim().replace(/[^ -~]/g, "?")),
};

/** A JSON reviver that keeps a long integer or decimal as raw JSON if a JavaScript number would round it. */
function preserveNumberPrecision(_, value, context) {
  const isLong = typeof value === "number" && /^-?[\d.]{16,}$/.test(context?.source);
  const isRounded = isLong && String(value) !== context.source.replace(/\.0$/, "");
  return isRounded ? JSON.rawJSON(context.source) : value;
}

/** Parse `text` as JSON without rounding long numbers. */
export const parseJson = (text) => JSON.parse(text, preserveNumberPrecision);

function fetchWithToken(path, options = {}) {
  const authorization = tokenStore.get() && { Authorization: `Bearer ${tokenStore.get()}` };
  return fetch(path, { ...options, headers: { ...authorization, ...options.headers } });
}

function throwNetworkError() {
  throw new ApiError(0, "The server does not answer.");
}

async function fetchOrThrow(path, options) {
  const response = await fetchWithToken(path, options).catch(throwNetworkError);
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  throw new ApiError(response.status, problem.detail ?? `The server answered ${response.status}.`);
}

const readJson = (response) => response.text().then(parseJson).catch(throwNetworkError);

/**
 * GET `path` and resolve to the parsed body. Rejects with an `ApiError`, whose `status` is 0 after a network
 * failure.
 */
export const getJson = (path) => fetchOrThrow(path).then(readJson);

/** Return a random key. `crypto.randomUUID()` is not available to a page that is served over plain HTTP. */
export const createIdempotencyKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

/** POST the JSON text `body` to `path` with `idempotencyKey`. The result and the errors are those of `getJson`. */
export const postJson = (path, body, idempotencyKey) =>
  fetchOrThrow(path, { method: "POST", body, headers: { "Idempotency-Key": idempotencyKey } }).then(readJson);

const pendingIdempotencyKeys = new Map();

/**
 * POST like `postJson`, and manage the idempotency key. While the outcome of a request is unknown, a repeat with the
 * same `path`, `body` and `subjectId` reuses its key, so the server applies it once.
 */
export async function postIdempotent(path, body, subjectId) {
  const requestId = JSON.stringify([path, body, subjectId]);
  const idempotencyKey = pendingIdempotencyKeys.get(requestId) ?? createIdempotencyKey();
  pendingIdempotencyKeys.delete(requestId);
  return postJson(path, body, idempotencyKey).catch((error) => {
    if (error.isOutcomeUnknown) pendingIdempotencyKeys.set(requestId, idempotencyKey);
    throw error;
  });
}

/**
 * Yield a run's server-sent events, in batches. This uses `fetch` because `EventSource` cannot send the token.
 * @param {string} runId
 * @param {number} after The id of the last event that was already received.
 * @param {AbortSignal} signal Closes the stream.
 */
export async function* streamEvents(runId, after, signal) {
  const response = await fetchOrThrow(`api/runs/${runId}/events`, { headers: { "Last-Event-ID": after }, signal });
  if (response.status === 204) return;
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  for (let chunk; !(chunk = await reader.read()).done;) {
    const lines = (partialLine + chunk.value).split("\n");
    partialLine = lines.pop();
    yield lines.filter((line) => line.startsWith("data: ")).map((line) => parseJson(line.slice(6)));
  }
}
