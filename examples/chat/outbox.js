// This tab's messages, in all conversations, until their sessions are known to hold them.

import { get, newId, post, runPath, sessionPath, sessionsPath } from "./api.js";
import { emit, emitInEveryTab, pause } from "./bus.js";
import { Refusal } from "./connection.js";
import { CONFIRMATION } from "./events.js";
import { load, save } from "./storage.js";

const RESEND_FOR_MS = 1_500;
const RESEND_AFTER_MS = 500;
const TITLE_LENGTH = 60;

export const titleOf = (text) => [...text].slice(0, TITLE_LENGTH).join("");

/** A message's `state` is "sending", "accepted" (it has a run) or "failed" (the user decides). */
export class Outbox {
  messages = load("outbox") ?? [];

  /** The conversations that began here, and may not exist on the server yet. */
  #uncreated = new Set(load("uncreated"));
  #deliveries = new Map();

  constructor() {
    // It may be hours since the page was left, so these are not sent again unasked.
    for (const each of this.messages) if (each.state === "sending") this.#fail(each);
  }

  of(sessionId) {
    return this.messages.filter((each) => each.sessionId === sessionId);
  }

  newSession() {
    const id = newId();
    this.#uncreated.add(id);
    return id;
  }

  isUncreated(sessionId) {
    return this.#uncreated.has(sessionId);
  }

  noteCreated(sessionId) {
    if (this.#uncreated.delete(sessionId)) this.#save();
  }

  send(sessionId, text) {
    this.#add({ sessionId, key: newId(), text });
  }

  /** The key comes from the call, so that two tabs cannot both answer it. */
  answer(sessionId, callId, confirmed) {
    const answer = { id: callId, name: CONFIRMATION, response: { confirmed } };
    this.#add({ sessionId, key: `answer-${callId}`, text: confirmed ? "Yes" : "No", answer });
  }

  retry(message) {
    Object.assign(message, { state: "sending", reason: "", runId: null, runStatus: null });
    this.#save();
    const before = this.#deliveries.get(message.sessionId);
    this.#deliveries.set(message.sessionId, this.#deliverAfter(before, message));
  }

  remove(message) {
    this.messages = this.messages.filter((each) => each !== message);
    this.#save();
  }

  /** Removes the messages that are among these events, even those that seemed to have failed. */
  removeStored(events) {
    const keys = new Set(events.map((each) => each.customMetadata?.messageKey));
    for (const message of this.messages) if (keys.has(message.key)) this.remove(message);
  }

  /** Gives each accepted message with its run, which is null if the server no longer knows it. */
  async readRuns() {
    const found = [];
    for (const message of this.messages.filter((each) => each.state === "accepted")) {
      await get(runPath(message.sessionId, message.runId)).then(
        (run) => found.push([message, run]),
        (error) => error.status === 404 && found.push([message, null]),
      );
    }
    return found;
  }

  settle(message, run) {
    if (!this.messages.includes(message)) return;
    if (run?.invocationId) {
      this.remove(message);
    } else if (!run) {
      this.#fail(message);
    } else if (run.endedAt) {
      if (!message.answer) message.key = newId(); // the old one may still name that run
      message.mayHaveArrived = false;
      this.#fail(message, "The agent did not get this.");
    } else {
      message.runStatus = run.status;
    }
  }

  #add(message) {
    if (this.messages.some((each) => each.key === message.key)) return;
    this.messages.push(message);
    this.retry(message);
  }

  async #deliverAfter(before, message) {
    await before;
    const deadline = performance.now() + RESEND_FOR_MS;
    while (message.state === "sending" && this.messages.includes(message)) {
      try {
        await this.#deliver(message);
      } catch (error) {
        if (!this.messages.includes(message)) return; // it has turned up in the session
        const isRefused = error instanceof Refusal;
        if (isRefused || performance.now() > deadline) {
          return this.#failWithThoseBehind(message, isRefused ? reasonFor(message, error) : "");
        }
        await pause(RESEND_AFTER_MS);
      }
    }
  }

  async #deliver(message) {
    const { sessionId, key, text, answer, mayHaveArrived } = message;
    if (this.isUncreated(sessionId)) await this.#createSession(sessionId, titleOf(text));
    const body = {
      newMessage: { role: "user", parts: [answer ? { functionResponse: answer } : { text }] },
      streaming: true,
      onBusy: "enqueue", // "interrupt" would also drop the messages that wait
      // ADK copies this to the stored event, which is how we recognise our message there.
      customMetadata: { messageKey: key },
    };
    message.mayHaveArrived = true;
    this.#save();
    try {
      // With the key, any number of attempts on any replicas make one run.
      const run = await post(`${sessionPath(sessionId)}/runs`, body, { "Idempotency-Key": key });
      Object.assign(message, { state: "accepted", runId: run.id, runStatus: run.status });
    } catch (error) {
      if (error instanceof Refusal) message.mayHaveArrived = mayHaveArrived;
      throw error;
    }
    this.#save();
    emitInEveryTab("stale");
  }

  async #createSession(sessionId, title) {
    const create = (state) => post(sessionsPath, { sessionId, state });
    await create({ title })
      // A server with a login takes the title only with --client-state title.
      .catch((error) => (error.status === 403 ? create({}) : Promise.reject(error)))
      .catch((error) => {
        if (error.status !== 409) throw error; // 409: an earlier attempt created it
      });
    this.noteCreated(sessionId);
  }

  /** An order must not overtake the allergy that was typed before it. */
  #failWithThoseBehind(message, reason) {
    this.#fail(message, `Not sent. ${reason}`.trim());
    for (const each of this.of(message.sessionId)) {
      if (each.state === "sending") this.#fail(each, "Not sent, as an earlier message failed.");
    }
  }

  #fail(message, reasonIfSure = "Not sent.") {
    const reason = message.mayHaveArrived ? "This may not have been sent." : reasonIfSure;
    Object.assign(message, { state: "failed", reason });
    emit("announce", reason);
    this.#save();
  }

  #save() {
    save("outbox", this.messages);
    save("uncreated", [...this.#uncreated]);
    emit("change");
  }
}

function reasonFor(message, refusal) {
  // Its key has been used for the opposite answer.
  if (message.answer && refusal.status === 422) return "This has already been answered.";
  return refusal.message;
}
