// The server's routes, on whichever replica answers.

const query = new URLSearchParams(location.search);
export const app = query.get("app") ?? "cafe";
// A token never goes in the address. Your own page would get it from your login's SDK.
const token = sessionStorage.getItem("token");
export const user = query.get("user") ?? userOf(token) ?? "guest";
export const sessionsPath =
  `/apps/${encodeURIComponent(app)}/users/${encodeURIComponent(user)}/sessions`;

// Behind a load balancer the page's own origin is enough. Without one, name each with ?replica=.
const replicas = query.has("replica") ? query.getAll("replica") : [location.origin];
let preferred = 0;

const ANSWER_MS = 20_000; // the server gives Redis 15 s, and then says what is wrong
const SILENCE_MS = 40_000; // the server sends a comment every 15 s

/** The server said no, so the request had no effect. After any other error we cannot tell. */
export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

function userOf(jwt) {
  try {
    const bytes = atob(jwt.split(".")[1].replaceAll("-", "+").replaceAll("_", "/"));
    return JSON.parse(new TextDecoder().decode(Uint8Array.from(bytes, (c) => c.charCodeAt(0)))).sub;
  } catch {
    return null; // there is none, or it is not a JWT
  }
}

/** Keeps it for this tab. */
export function logIn(newToken) {
  sessionStorage.setItem("token", newToken);
  location.reload();
}

/** Tries each replica once, so it is only for requests that are safe to repeat. */
async function request(path, { signal, headers, ...options } = {}) {
  let reason = "The server cannot be reached.";
  for (const index of replicas.map((_, step) => (preferred + step) % replicas.length)) {
    const patience = new AbortController();
    const timer = setTimeout(() => patience.abort(), ANSWER_MS);
    const signals = AbortSignal.any([patience.signal, signal].filter(Boolean));
    const response = await fetch(new URL(path, replicas[index]), {
      ...options,
      headers: { ...headers, ...(token && { Authorization: `Bearer ${token}` }) },
      signal: signals,
      cache: "no-store",
    }).catch(() => null);
    clearTimeout(timer);
    signal?.throwIfAborted();
    if (!response) continue;
    if (response.ok) {
      preferred = index;
      return response;
    }
    reason = await reasonIn(response);
    if (response.status === 401) dispatchEvent(new Event("loginneeded"));
    if (response.status < 500) throw new Refusal(response.status, reason);
  }
  throw new Error(reason);
}

async function reasonIn(response) {
  const { detail } = await response.json().catch(() => ({}));
  const text = Array.isArray(detail) ? detail.map((each) => each.msg).join("; ") : detail;
  return `${text ?? `The server answered ${response.status}`}`.replace(/\.?$/, ".");
}

export async function post(path, body = {}, headers = {}) {
  const response = await request(path, {
    method: "POST",
    headers: { "Content-Type": "application/json", ...headers },
    body: JSON.stringify(body),
  });
  return response.json();
}

export const get = async (path) => (await request(path)).json();

/** Gives a page's items, newest first, and the path of the next page if there is one. */
export async function getPage(path) {
  const response = await request(path);
  const link = response.headers.get("Link")?.match(/<([^>]*)>; rel="next"/);
  const next = link && path.split("?")[0] + new URL(link[1], response.url).search;
  return { items: await response.json(), next };
}

/**
 * Gives an "open" frame, and then those after the cursor until the connection ends.
 * EventSource would do for one origin, but it cannot take its cursor to another replica.
 */
export async function* frames(path, cursor, signal) {
  const response = await request(path, {
    headers: cursor ? { "Last-Event-ID": cursor } : {},
    signal,
  });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const hangUp = () => reader.cancel().catch(() => {});
  let unread = "";
  try {
    yield { event: "open", replica: new URL(response.url).host };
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
