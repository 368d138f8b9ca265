// Keeps one run's trace and events up to date. It follows the run's event stream, and reloads the trace after each
// stored event.

import { getJson, streamEvents } from "./api.js";
import { isOpen } from "./run-status.js";

const REFRESH_INTERVAL_MS = 120;
const TEXT_RESET_EVENTS = ["text_rejected", "proposed", "step_started"];

/**
 * Watches the run `runId`, and calls `onChange` after `trace`, `events`, `streamedTexts` or `error` may have
 * changed.
 */
export class RunWatcher {
  trace = null;
  events = [];
  // The partial reply of each step's model, by step number. It is not part of the stored events.
  streamedTexts = new Map();
  error = null;
  #abortController = null;
  #isLoading = false;
  #isStale = false;
  #isStopped = false;

  constructor(runId, onChange) {
    Object.assign(this, { runId, onChange });
    this.refresh();
  }

  /** Reload the trace. Calls are coalesced, so at most one request is in progress. */
  async refresh() {
    this.#isStale = true;
    if (this.#isLoading) return;
    this.#isLoading = true;
    while (this.#isStale && !this.#isStopped) {
      this.#isStale = false;
      try {
        const previousRun = this.trace?.run;
        this.trace = await getJson(`api/runs/${this.runId}/trace`);
        const { run } = this.trace;
        if (isOpen(run) || this.error || previousRun?.ended !== run.ended || !this.events.length) this.#followEvents();
        this.error = null;
      } catch (error) {
        this.error = error;
      }
      if (!this.#isStopped) this.onChange();
      await new Promise((resolve) => setTimeout(resolve, REFRESH_INTERVAL_MS));
    }
    this.#isLoading = false;
  }

  /**
   * Close the event stream until the next refresh. A browser allows six connections to a server, so a hidden tab
   * releases its own.
   */
  pause() {
    this.#abortController?.abort();
  }

  stop() {
    this.#isStopped = true;
    this.pause();
  }

  #applyEvent(event) {
    const { id, type, step, data } = event;
    // An event that is not stored, such as `text_delta`, repeats the id of the last stored event.
    if (id > this.events.length) this.events.push(event);
    if (TEXT_RESET_EVENTS.includes(type)) this.streamedTexts.delete(step);
    // `data.offset` counts code points, not UTF-16 units.
    if (type === "text_delta")
      this.streamedTexts.set(
        step,
        [...(this.streamedTexts.get(step) ?? "")].slice(0, data.offset).join("") + data.text,
      );
  }

  async #followEvents() {
    if (this.#abortController || this.#isStopped) return;
    this.#abortController = new AbortController();
    try {
      for await (const batch of streamEvents(this.runId, this.events.length, this.#abortController.signal)) {
        const previousCount = this.events.length;
        for (const event of batch) this.#applyEvent(event);
        if (this.events.length > previousCount) this.refresh();
        else if (batch.length && !this.#isStopped) this.onChange();
      }
    } catch (error) {
      // The next refresh resumes the stream after the last received event.
      this.error = error;
    } finally {
      this.#abortController = null;
    }
  }
}
