// One conversation: its stored events, the reply under way, and the messages not yet stored.

import { Refusal, frames, get, getPage, post, sessionsPath } from "./api.js";

const PAGE_SIZE = 50;
const RETRY_MS = 500;
const RESEND_FOR_MS = 1_500;

const pause = () => new Promise((resolve) => setTimeout(resolve, RETRY_MS));

export const newId = () => crypto.getRandomValues(new BigUint64Array(2)).join("-");

export const textOf = (event) =>
  (event.content?.parts ?? []).map((part) => (part.thought ? "" : (part.text ?? ""))).join("");

export class Conversation extends EventTarget {
  /** Whole events, oldest first: those read from the session, then those only streamed so far. */
  stored = [];
  streamed = [];
  /** The path of the page before `stored`, if there is one. */
  earlier = null;
  /** The newest runs, and the id of the one under way. */
  runs = [];
  running = null;
  /** The unfinished text of the reply. */
  draft = "";
  /** A message stays here, and survives a reload, until the session is known to have it. */
  outbox;
  replica = "";
  problem = "";

  #path;
  #cursor = null;
  #isFollowing = false;
  #closing = new AbortController();
  #sending = Promise.resolve();
  #reading = Promise.resolve();
  #nextRead;

  constructor(id) {
    super();
    this.id = id;
    this.#path = `${sessionsPath}/${encodeURIComponent(id)}`;
    this.outbox = JSON.parse(sessionStorage.getItem(this.#path) ?? "[]");
  }

  open() {
    for (const message of this.outbox) if (message.state === "sending") this.retry(message);
    this.#follow();
  }

  close() {
    this.#closing.abort();
  }

  /** In mid-reply a message is a correction: it ends the reply and takes its place. */
  send(text, { isFirst = false } = {}) {
    const onBusy = this.running ? "interrupt" : "enqueue";
    const message = { key: newId(), text, onBusy, isFirst };
    this.outbox.push(message);
    this.retry(message);
  }

  retry(message) {
    // The old key would only name the run that ended without storing the message.
    if (message.runId) Object.assign(message, { key: newId(), runId: null });
    this.#mark(message, "sending");
    this.#sending = this.#sending.then(() => this.#deliver(message));
  }

  discard(message) {
    this.outbox = this.outbox.filter((each) => each !== message);
    this.#save();
  }

  async stop() {
    const path = `${this.#path}/runs/${this.running}/cancel`;
    await this.#reporting("The reply was not stopped.", () => post(path));
  }

  async readEarlier() {
    await this.#reporting("Earlier messages were not loaded.", async () => {
      const path = this.earlier;
      const page = await getPage(path);
      if (path !== this.earlier) return;
      this.stored.unshift(...page.items.reverse());
      this.earlier = page.next;
    });
  }

  /** Gives that version of an artifact, as a part. */
  readFile(name, version) {
    return get(`${this.#path}/artifacts/${encodeURIComponent(name)}/versions/${version}`);
  }

  async #deliver(message) {
    const body = {
      newMessage: { role: "user", parts: [{ text: message.text }] },
      streaming: true,
      onBusy: message.onBusy,
      // ADK copies this to the stored event, which is how we recognise our message there.
      customMetadata: { messageKey: message.key },
    };
    const deadline = performance.now() + RESEND_FOR_MS;
    for (let isRepeat = false; ; isRepeat = true) {
      try {
        if (message.isFirst) await this.#createSession(message.text);
        // With the key, any number of attempts on any replicas make one run.
        const run = await post(`${this.#path}/runs`, body, { "Idempotency-Key": message.key });
        message.runId = run.id;
        this.#mark(message, "accepted");
        this.#follow();
        return this.#read();
      } catch (error) {
        if (error instanceof Refusal) {
          return this.#mark(message, "unsent", `Not sent. ${error.message}`);
        }
        if (isRepeat && performance.now() > deadline) {
          return this.#mark(message, "unsent", `This may not have been sent. ${error.message}`);
        }
        await pause();
      }
    }
  }

  async #createSession(text) {
    const title = [...text].slice(0, 60).join("");
    const create = (state) => post(sessionsPath, { sessionId: this.id, state });
    await create({ title })
      // A server with a login takes the title only with --client-state title.
      .catch((error) => (error.status === 403 ? create({}) : Promise.reject(error)))
      .catch((error) => {
        if (error.status !== 409) throw error; // 409: an earlier attempt created it
      });
  }

  /** Follows every run of the session, whichever tab started it and whichever replica has it. */
  async #follow() {
    if (this.#isFollowing) return;
    this.#isFollowing = true;
    const { signal } = this.#closing;
    while (!signal.aborted) {
      try {
        for await (const frame of frames(`${this.#path}/live`, this.#cursor, signal)) {
          this.#cursor = frame.id ?? this.#cursor;
          this.#take(frame);
          this.#changed();
        }
      } catch (error) {
        if (error instanceof Refusal && this.#cursor) {
          // Our frames are no longer kept, so start again from what the session has.
          [this.#cursor, this.running, this.draft] = [null, null, ""];
        } else if (error instanceof Refusal) {
          if (!this.outbox.some((message) => message.isFirst)) {
            this.problem = `This conversation cannot be opened. ${error.message}`;
            break;
          }
        } else {
          const reason = error instanceof TypeError ? "The connection was lost." : error.message;
          this.problem = `${reason} Reconnecting…`;
        }
      }
      this.replica = "";
      this.#changed();
      await pause();
    }
    this.#isFollowing = false;
    this.#changed();
  }

  #take({ event: kind, data, replica }) {
    if (kind === "open") {
      [this.replica, this.problem] = [replica, ""];
      this.#read();
    } else if (kind === "start" || kind === "end") {
      [this.running, this.draft] = [kind === "start" ? data.id : null, ""];
      if (kind === "end") this.#announce(data.status === "succeeded" ? "" : endingOf(data));
      this.#read();
    } else if (kind === "restart") {
      this.draft = ""; // another replica goes on from the last whole event
    } else if (kind === "error") {
      throw new Error(data.error.replace(/\.?$/, "."));
    } else if (data.partial) {
      this.draft += textOf(data);
    } else {
      if (data.content) this.draft = "";
      if (!this.events.some((each) => each.id === data.id)) this.streamed.push(data);
      this.#announce(textOf(data));
    }
  }

  get events() {
    return [...this.stored, ...this.streamed];
  }

  /** Frames leave out what users wrote, and runs that never began, so those are read. */
  #read(delay = RETRY_MS / 4) {
    clearTimeout(this.#nextRead);
    this.#reading = this.#reading.then(async () => {
      if (this.#closing.signal.aborted) return;
      const isSettled = await this.#readNewest().catch((error) => {
        if (this.replica) this.problem = `The messages were not loaded. ${error.message}`;
        return error instanceof Refusal;
      });
      clearTimeout(this.#nextRead);
      const readAgain = () => this.#read(Math.min(2 * delay, 4 * RETRY_MS));
      if (!isSettled) this.#nextRead = setTimeout(readAgain, delay);
      this.#save();
    });
  }

  async #readNewest() {
    // Runs first: if one has ended, the events that are read next include all of its own.
    this.runs = (await getPage(`${this.#path}/runs?limit=${PAGE_SIZE}`)).items;
    const page = await getPage(`${this.#path}/events?limit=${PAGE_SIZE}`);
    const newest = page.items.reverse();
    const overlap = this.stored.findIndex((each) => each.id === newest[0]?.id);
    if (overlap < 0) this.earlier = page.next;
    this.stored = [...this.stored.slice(0, Math.max(overlap, 0)), ...newest];
    // What is older than the page is not lost: it is on an earlier one.
    const isNew = ({ id, timestamp }) =>
      !this.stored.some((each) => each.id === id) && !(timestamp < newest[0]?.timestamp);
    this.streamed = this.streamed.filter(isNew);
    if (this.replica) this.problem = "";
    this.#settleOutbox();
    const isUnheardOf = (run) => run.status === "running" && !run.invocationId;
    return !this.runs.some(isUnheardOf) && !this.outbox.some((each) => each.state === "accepted");
  }

  #settleOutbox() {
    const storedKeys = new Set(this.stored.map((each) => each.customMetadata?.messageKey));
    for (const message of this.outbox) {
      const run = this.runs.find((each) => each.id === message.runId);
      if (storedKeys.has(message.key) || run?.invocationId) {
        this.discard(message);
      } else if (run?.endedAt && message.state === "accepted") {
        this.#mark(message, "unsent", `The agent did not get this. ${endingOf(run)}`);
      }
    }
  }

  async #reporting(failure, action) {
    try {
      await action();
    } catch (error) {
      this.problem = `${failure} ${error.message}`;
    }
    this.#changed();
  }

  #mark(message, state, reason = "") {
    Object.assign(message, { state, reason });
    this.#announce(reason);
    this.#save();
  }

  #save() {
    this.#changed();
    // Once it is closed, the conversation may have been opened again, with a newer outbox.
    if (this.#closing.signal.aborted) return;
    try {
      sessionStorage.setItem(this.#path, JSON.stringify(this.outbox));
    } catch (error) {
      console.warn("Unsent messages will not survive a reload:", error);
    }
  }

  #changed() {
    this.dispatchEvent(new Event("change"));
  }

  #announce(text) {
    if (text) this.dispatchEvent(new CustomEvent("announce", { detail: text }));
  }
}

/** Says how a run that did not succeed came to its end. */
export function endingOf({ status, error }) {
  return status === "cancelled" ? "Stopped." : `The reply broke off: ${error ?? status}`;
}
