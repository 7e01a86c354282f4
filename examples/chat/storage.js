// What this tab keeps across reloads, for each app and user.

import { app, user } from "./identity.js";

const keyOf = (name) => JSON.stringify([app, user, name]);

export const load = (name) => JSON.parse(sessionStorage.getItem(keyOf(name)));

export function save(name, value) {
  try {
    if (value) sessionStorage.setItem(keyOf(name), JSON.stringify(value));
    else sessionStorage.removeItem(keyOf(name));
  } catch (error) {
    console.warn(`The ${name} will not survive a reload:`, error);
  }
}
