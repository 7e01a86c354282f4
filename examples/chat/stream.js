// Reads Server-Sent Events without using up the browser's connections.

import { request } from "./connection.js";

// Over HTTP/1.1, all tabs together get six connections to a host. Half stay free for requests.
const SLOTS = ["stream 1", "stream 2"];
const SHARED_SLOT = "stream 3";
const GLANCE_MS = 200;
const SILENCE_MS = 20_000; // the server sends a comment every 15 s

/**
 * Calls `take` with each frame after the cursor, until the connection ends.
 * A tab that finds no slot free queues for the shared one, takes what has come, and hangs up.
 */
export async function follow(path, cursor, signal, take) {
  const read = async (limitMs) => {
    for await (const frame of frames(path, cursor, signal, limitMs)) take(frame);
    return true;
  };
  // A page that is neither on HTTPS nor on this machine has no locks.
  if (!navigator.locks) return read(GLANCE_MS);
  for (const slot of SLOTS) {
    if (await navigator.locks.request(slot, { ifAvailable: true }, (held) => held && read())) return;
  }
  await navigator.locks.request(SHARED_SLOT, { signal }, () => read(GLANCE_MS));
}

/** EventSource cannot send a token, or take its cursor to another replica. */
export async function* frames(path, cursor, signal, limitMs) {
  const response = await request(path, {
    headers: cursor ? { "Last-Event-ID": cursor } : {},
    signal,
  });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const hangUp = () => reader.cancel().catch(() => {});
  if (limitMs) setTimeout(hangUp, limitMs);
  let unread = "";
  try {
    while (true) {
      // A replica that is frozen or cut off does not close the connection.
      const timer = setTimeout(hangUp, SILENCE_MS);
      const { value, done } = await reader.read().finally(() => clearTimeout(timer));
      if (done) return;
      const blocks = (unread + value).split(/\r?\n\r?\n/);
      unread = blocks.pop();
      for (const block of blocks) {
        const lines = block.split(/\r?\n/).map((line) => line.split(/: ?(.*)/s, 2));
        const { id, event, data } = Object.fromEntries(lines);
        if (data) yield { id, event, data: JSON.parse(data) };
      }
    }
  } finally {
    hangUp();
  }
}
