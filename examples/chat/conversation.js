// The open conversation: its stored events, its runs, and the reply under way.

import { get, getPages, post, runPath, sessionPath } from "./api.js";
import { emit } from "./bus.js";
import { Refusal } from "./connection.js";
import { Reply } from "./reply.js";

const PAGE_SIZE = 50;

export class Conversation {
  /** Oldest first. */
  stored = [];
  runs = [];
  isLoaded = false;
  /** Why it could not be read, and why the user's last action failed. */
  readProblem = "";
  actionProblem = "";

  #path;
  #earlierEvents = null;
  #earlierRuns = null;
  #reply = null;
  #isClosed = false;

  constructor(id) {
    this.id = id;
    this.#path = sessionPath(id);
  }

  close() {
    this.#isClosed = true;
    this.#reply?.close();
  }

  get hasEarlier() {
    return Boolean(this.#earlierEvents);
  }

  /** The run under way, or else the next in the queue. */
  get current() {
    const open = this.runs.filter((run) => !run.endedAt);
    return open.find((run) => run.status === "running") ?? open[0];
  }

  /** Its stream may show that it has left the queue before its record is read again. */
  get running() {
    return this.current?.status === "running" || this.#reply?.hasBegun ? this.current : undefined;
  }

  /** The reply's whole events that `stored` does not have yet. */
  get streamed() {
    const ids = new Set(this.stored.map((each) => each.id));
    const isOnEarlierPage = (event) => this.hasEarlier && event.timestamp < this.stored[0].timestamp;
    return (this.#reply?.events ?? []).filter((each) => !ids.has(each.id) && !isOnEarlierPage(each));
  }

  /** Empty while the stream is behind the session, which then has this text in full. */
  get unfinishedText() {
    const { text = "", invocationId, timestamp } = this.#reply?.unfinished ?? {};
    const finishes = (each) =>
      each.invocationId === invocationId && each.content && each.timestamp >= timestamp;
    return this.stored.some(finishes) ? "" : text;
  }

  /** Reads what is new, however much that is. Gives whether it could. */
  async read() {
    try {
      // Runs first: if one has ended, the events that are read next include all of its own.
      const oldestOpen = this.runs.find((run) => !run.endedAt);
      const runs = await this.#readBackTo("runs", oldestOpen ?? this.runs.at(-1));
      const events = await this.#readBackTo("events", this.stored.at(-1));
      if (!overlaps(this.runs, runs.items)) this.#earlierRuns = runs.next;
      if (!overlaps(this.stored, events.items)) this.#earlierEvents = events.next;
      this.runs = joined(this.runs, runs.items);
      this.stored = joined(this.stored, events.items);
      [this.isLoaded, this.readProblem] = [true, ""];
    } catch (error) {
      const isRefused = error instanceof Refusal;
      const reason = error.status === 404 ? "It does not exist any more." : error.message;
      this.readProblem = isRefused
        ? `This conversation cannot be opened. ${reason}`
        : "The messages were not loaded. Trying again…";
      if (error.status === 404) this.runs = this.runs.filter((run) => run.endedAt);
    }
    this.#followCurrent();
    return !this.readProblem;
  }

  async readEarlier() {
    await this.#reporting("Earlier messages were not loaded.", async () => {
      const path = this.#earlierEvents;
      const events = await getPages(path);
      // Only its run says how a reply ended, if nothing was stored to mark that.
      const reachesBack = (runs) => runs.at(-1)?.createdAt <= events.items.at(-1)?.timestamp;
      const runs = this.#earlierRuns && (await getPages(this.#earlierRuns, reachesBack));
      if (path !== this.#earlierEvents) return;
      [this.stored, this.#earlierEvents] = [prepended(events.items, this.stored), events.next];
      if (runs) [this.runs, this.#earlierRuns] = [prepended(runs.items, this.runs), runs.next];
    });
  }

  /** By id, so that a late request cannot stop the next reply. Gives whether the server took it. */
  cancel(runId, failure = "The reply may not have been stopped.") {
    return this.#reporting(failure, async () => {
      await post(`${runPath(this.id, runId)}/cancel`);
      emit("stale");
    });
  }

  /** Gives that version of an artifact, as a part. */
  readFile(name, version) {
    return get(`${this.#path}/artifacts/${encodeURIComponent(name)}/versions/${version}`);
  }

  #readBackTo(what, known) {
    const isEnough = (items) => !known || items.some((each) => each.id === known.id);
    return getPages(`${this.#path}/${what}?limit=${PAGE_SIZE}`, isEnough);
  }

  #followCurrent() {
    const runId = this.current?.id;
    if (this.#isClosed || runId === this.#reply?.runId) return;
    this.#reply?.close();
    this.#reply = runId ? new Reply(this.id, runId) : null;
    this.actionProblem = "";
  }

  async #reporting(failure, action) {
    try {
      await action();
      this.actionProblem = "";
    } catch (error) {
      this.actionProblem = error instanceof Refusal ? `${failure} ${error.message}` : failure;
    }
    emit("change");
    return !this.actionProblem;
  }
}

// `known` is oldest first, and `read` newest first, as the server gives it.

const startOf = (known, read) => known.findIndex((each) => each.id === read.at(-1)?.id);

const overlaps = (known, read) => startOf(known, read) >= 0;

const joined = (known, read) => [
  ...known.slice(0, Math.max(startOf(known, read), 0)),
  ...read.toReversed(),
];

const prepended = (read, known) => [...read.toReversed(), ...known];
