// The server's JSON routes.

import { Unavailable, request } from "./connection.js";
import { app, user } from "./identity.js";

export const sessionsPath =
  `/apps/${encodeURIComponent(app)}/users/${encodeURIComponent(user)}/sessions`;
export const sessionPath = (id) => `${sessionsPath}/${encodeURIComponent(id)}`;
export const runPath = (sessionId, runId) => `${sessionPath(sessionId)}/runs/${runId}`;

export const newId = () => crypto.getRandomValues(new BigUint64Array(2)).join("-");

const bodyOf = (response) => response.json().catch(() => Promise.reject(new Unavailable()));

export const get = async (path) => bodyOf(await request(path));

export async function post(path, body = {}, headers = {}) {
  const response = await request(path, {
    method: "POST",
    headers: { "Content-Type": "application/json", ...headers },
    body: JSON.stringify(body),
  });
  return bodyOf(response);
}

/**
 * Reads pages until the items so far are enough.
 * Gives them, newest first, and the path of the next page if there is one.
 */
export async function getPages(path, isEnough = () => true) {
  const items = [];
  let next = path;
  do {
    const response = await request(next);
    items.push(...(await bodyOf(response)));
    const link = response.headers.get("Link")?.match(/<([^>]*)>; rel="next"/);
    next = link ? path.split("?")[0] + new URL(link[1], response.url).search : null;
  } while (next && !isEnough(items));
  return { items, next };
}
