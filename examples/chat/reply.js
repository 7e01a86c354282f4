// Follows one run, whichever tab started it and whichever replica has it.

import { runPath } from "./api.js";
import { emit, on, pause } from "./bus.js";
import { textOf } from "./events.js";
import { follow } from "./stream.js";

const RECONNECT_MS = 500;

export class Reply {
  /** The whole events so far. */
  events = [];
  /** The text being written, with the `invocationId` and `timestamp` of its first piece. */
  unfinished = null;

  #cursor = null;
  #connection;
  #closing = new AbortController();

  constructor(sessionId, runId) {
    this.runId = runId;
    const untilClosed = { signal: this.#closing.signal };
    const hangUp = () => this.#connection?.abort();
    on("reconnect", hangUp, untilClosed);
    document.addEventListener("visibilitychange", hangUp, untilClosed);
    this.#follow(`${runPath(sessionId, runId)}/events`);
  }

  get hasBegun() {
    return this.events.length > 0 || this.unfinished !== null;
  }

  close() {
    this.#closing.abort();
  }

  async #follow(path) {
    while (!this.#closing.signal.aborted) {
      this.#connection = new AbortController();
      const signal = AbortSignal.any([this.#connection.signal, this.#closing.signal]);
      try {
        if (!document.hidden) await follow(path, this.#cursor, signal, (each) => this.#take(each));
      } catch (error) {
        // The frames are not kept. The whole events still come from the session.
        if ([400, 404, 410].includes(error.status)) this.close();
      }
      await pause(RECONNECT_MS);
    }
  }

  #take({ id, event: kind, data }) {
    if (kind === "error") return; // the stream ends here, and the run may go on
    // Frames leave out what the user wrote, which is stored by the time of the first.
    if (!this.#cursor || kind === "end") emit("stale");
    this.#cursor = id;
    if (kind === "end") {
      this.close();
    } else if (kind === "restart") {
      this.unfinished = null; // another replica goes on from the last whole event
    } else if (data.partial) {
      this.unfinished ??= { text: "", invocationId: data.invocationId, timestamp: data.timestamp };
      this.unfinished.text += textOf(data);
    } else {
      if (data.content) this.unfinished = null;
      if (!this.events.some((each) => each.id === data.id)) this.events.push(data);
    }
    emit("change");
  }
}
