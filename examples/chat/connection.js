// Sends each request to whichever replica answers, and knows whether one does.

import { emit } from "./bus.js";
import { token } from "./identity.js";

const READ_MS = 3_000;
const WRITE_MS = 5_000; // a cancel may take 3 s
const LONGEST_MS = 15_000;

// Behind a load balancer the page's own origin is enough. Without one, name each with ?replica=.
const named = new URLSearchParams(location.search).getAll("replica");
export const replicas = named.length ? named : [location.origin];

/** `state` is "connecting", "connected", "down" or "login". `replica` indexes `replicas`. */
export const connection = { state: "connecting", replica: 0 };

let lastAnswer = { at: 0, tookMs: 0 };
let timeoutsInARow = 0;

/** The server said no, so the request had no effect. */
export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** No replica answered, or each failed. The request may still have had its effect. */
export class Unavailable extends Error {
  constructor() {
    // Not the server's text: with no login it is meant for operators, and names Redis's address.
    super("The service is not available.");
  }
}

/** Tries each replica once, so it is only for requests that are safe to repeat. */
export async function request(path, options = {}) {
  const [began, isRead] = [performance.now(), !options.method];
  const patience = patienceFor(isRead);
  const noteOutage = () => isRead && lastAnswer.at < began && enter("down", connection.replica);
  let [hasTimedOut, isOnlyThisRequest] = [false, false];
  for (const index of replicas.map((_, step) => (connection.replica + step) % replicas.length)) {
    const sent = performance.now();
    const response = await fetchWithin(patience, new URL(path, replicas[index]), options);
    options.signal?.throwIfAborted();
    if (response === "timeout") {
      hasTimedOut = true;
      noteOutage(); // now, as the other replicas may take as long
    } else if (response?.status < 500) {
      lastAnswer = { at: performance.now(), tookMs: performance.now() - sent };
      timeoutsInARow = 0;
      enter(response.status === 401 ? "login" : "connected", index);
      if (response.ok) return response;
      throw new Refusal(response.status, await reasonIn(response));
    } else if (response) {
      isOnlyThisRequest ||= response.status === 500;
      console.warn(path, await reasonIn(response));
    }
  }
  if (hasTimedOut && isRead) timeoutsInARow += 1;
  if (!isOnlyThisRequest) noteOutage();
  throw new Unavailable();
}

/** Short, so that an outage soon shows. It grows, so that a slow network still gets through. */
function patienceFor(isRead) {
  const least = isRead ? READ_MS * 2 ** timeoutsInARow : WRITE_MS;
  return Math.min(Math.max(least, 2 * lastAnswer.tookMs), LONGEST_MS);
}

/** Gives the response, "timeout", or null if the network failed. */
async function fetchWithin(ms, url, { signal, headers, ...options }) {
  const patience = new AbortController();
  const timer = setTimeout(() => patience.abort(), ms);
  // A replica can also freeze in the middle of a body. A stream's reader sees to that itself.
  const ending = signal ?? AbortSignal.timeout(ms + LONGEST_MS);
  try {
    return await fetch(url, {
      ...options,
      headers: { ...headers, ...(token && { Authorization: `Bearer ${token}` }) },
      signal: AbortSignal.any([patience.signal, ending]),
      cache: "no-store",
    });
  } catch {
    return patience.signal.aborted ? "timeout" : null;
  } finally {
    clearTimeout(timer);
  }
}

function enter(state, replica) {
  if (state === connection.state && replica === connection.replica) return;
  const hasLeftReplica = state === "down" || replica !== connection.replica;
  Object.assign(connection, { state, replica });
  if (hasLeftReplica) emit("reconnect");
  emit("change");
}

async function reasonIn(response) {
  if (response.status === 401) return "You need to log in.";
  const { detail } = (await response.json().catch(() => null)) ?? {};
  const text = Array.isArray(detail) ? detail.map((each) => each.msg).join("; ") : detail;
  return `${text ?? `The server answered ${response.status}`}`.replace(/\.?$/, ".");
}
