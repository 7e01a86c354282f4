// Turns a conversation and its unstored messages into rows, which are plain data.

import { CONFIRMATION, answersIn, callText, callsIn, questionOf, textOf } from "./events.js";

export function* rowsOf(conversation, messages) {
  const { stored, streamed, runs, running } = conversation;
  const answers = [...stored.flatMap(answersIn), ...messages.flatMap((each) => each.answer ?? [])];
  const answered = new Set(answers.map((each) => each.id));
  const lastEvents = new Map(stored.map((event) => [event.invocationId, event]));
  const lastRuns = new Map(runs.map((run) => [run.invocationId, run]));
  let calls = [];
  for (const [index, event] of stored.entries()) {
    if (event.author === "user" && textOf(event)) calls = [];
    calls.push(...callsIn(event).filter((call) => call.name !== CONFIRMATION));
    yield* rowsOfEvent(event, answered);
    const isLast = lastEvents.get(event.invocationId) === event;
    const ending = endingAt(event, stored[index + 1], isLast, lastRuns.get(event.invocationId));
    if (ending) yield rowOfEnding(event.id, ending, calls);
  }
  // A run that fails before its first event names no invocation.
  const newest = runs.at(-1);
  if (newest?.error && !newest.invocationId) yield rowOfEnding(newest.id, newest, []);

  const nextInQueue = runs.find((run) => run.status === "queued" && run !== running);
  const isBeingAnswered = (message) => running && message.runId === running.id;
  for (const { key, text } of messages.filter(isBeingAnswered)) {
    yield { id: key, kind: "pending", text };
  }
  for (const event of streamed) yield* rowsOfEvent(event, answered);
  if (running) yield { kind: "agent", text: conversation.unfinishedText, isBusy: true };
  // Only the oldest can be tried again, or an order could overtake the allergy before it.
  const oldestFailed = messages.find((each) => each.state === "failed");
  for (const message of messages.filter((each) => !isBeingAnswered(each))) {
    const runAhead = message.runId === nextInQueue?.id ? running?.id : undefined;
    yield rowOfMessage(message, runAhead, message === oldestFailed);
  }
}

function* rowsOfEvent(event, answered) {
  const { id, author } = event;
  const text = textOf(event);
  if (text) yield { id, kind: author === "user" ? "user" : "agent", text };
  for (const { id, name, response } of answersIn(event)) {
    if (name === CONFIRMATION) yield { id, kind: "user", text: response?.confirmed ? "Yes" : "No" };
  }
  for (const call of callsIn(event)) {
    if (call.name !== CONFIRMATION) {
      yield { id: call.id, kind: "note", text: callText(call) };
    } else {
      const actions = answered.has(call.id) ? [] : ["yes", "no"];
      yield { id: call.id, kind: "agent", text: questionOf(call), actions };
    }
  }
  for (const [name, version] of Object.entries(event.actions?.artifactDelta ?? {})) {
    yield { id, kind: "file", text: name, version };
  }
}

/** How a reply ended at this event, if it ended badly. An event's mark outlasts the run's record. */
function endingAt(event, next, isLast, run) {
  const hasEndedBadly = run?.endedAt && run.status !== "succeeded";
  if (hasEndedBadly && isLast) return run;
  const markOf = (each) => each?.customMetadata?.run_status;
  if (next?.invocationId === event.invocationId && markOf(next)) return null;
  if (markOf(event)) return { status: markOf(event) };
  if (hasEndedBadly) return null; // it is said once, at the last event
  // A plain Runner records a Stop as an error.
  if (event.errorCode === "INVOCATION_ABORTED") return { status: "cancelled" };
  if (event.errorCode || event.errorMessage) return { error: `${event.errorCode ?? ""}: ` };
  return null;
}

function rowOfEnding(id, { status, error }, calls) {
  // The rest of an error's text is for operators, and may name Redis's address.
  const [cause] = error?.match(/^(ModelError: )?\w+(?=: )|^Something went wrong in run \S+$/) ?? [];
  const isStop = status === "cancelled";
  const ending = isStop ? "Stopped." : `The reply broke off${cause ? `: ${cause}` : ""}.`;
  // Or the user would take the missing reply for a missing order, and order again.
  const warning = calls.length ? ` That does not undo ${calls.map(callText).join(", ")}.` : "";
  return { id, kind: isStop ? "note" : "note failed", text: ending + warning, isEnding: true };
}

function rowOfMessage({ key: id, text, state, reason, runStatus }, runAhead, canRetry) {
  if (state === "failed") {
    const actions = canRetry ? ["retry", "discard"] : ["discard"];
    return { id, kind: "unsent", text, status: reason, actions };
  }
  if (runStatus !== "queued") return { id, kind: "pending", text, status: "Sending…" };
  const actions = runAhead ? ["correct", "withdraw"] : ["withdraw"];
  return { id, kind: "pending", text, status: "Waiting for its turn…", actions, runAhead };
}
