// Keeps the page in step with the server. Its reads are also how an outage comes to light.

import { emit, on } from "./bus.js";
import { connection } from "./connection.js";

const INTERVAL_MS = 1_000;

/** An idle tab reads only the list, and holds no stream. A hidden one reads nothing. */
export async function keepInStep(list, outbox, openConversation) {
  const readAt = new WeakMap();
  let wake;
  on("stale", () => wake());
  document.addEventListener("visibilitychange", () => wake());

  async function readConversation(conversation) {
    const listed = list.find(conversation.id);
    if (listed) outbox.noteCreated(conversation.id);
    if (outbox.isUncreated(conversation.id)) return true;
    const isQuiet = !conversation.current && !outbox.of(conversation.id).length;
    if (isQuiet && listed && listed.lastUpdateTime === readAt.get(conversation)) return true;
    const isRead = await conversation.read();
    readAt.set(conversation, isRead ? listed?.lastUpdateTime : null);
    outbox.removeStored(conversation.stored);
    return isRead;
  }

  async function readAll() {
    if (!(await list.read()) && connection.state !== "connected") return;
    const runs = await outbox.readRuns();
    const conversation = openConversation();
    const isRead = conversation && (await readConversation(conversation));
    for (const [message, run] of runs) {
      // Or it would leave the page before the stored message is there to replace it.
      const wouldVanish = message.sessionId === conversation?.id && !isRead && run?.invocationId;
      if (!wouldVanish) outbox.settle(message, run);
    }
  }

  while (true) {
    const { promise: woken, resolve } = Promise.withResolvers();
    wake = resolve;
    if (!document.hidden) {
      await readAll().catch(reportError);
      emit("change");
      setTimeout(resolve, INTERVAL_MS);
    }
    await woken;
  }
}
