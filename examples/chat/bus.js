// How the parts of the page tell each other that something has happened.

const bus = new EventTarget();
const otherTabs = new BroadcastChannel("chat");
otherTabs.onmessage = ({ data: name }) => emit(name);

/**
 * "change": draw again. "stale": read the server again. "announce": a text for screen readers.
 * "reconnect": the replica in use has stopped answering.
 */
export const emit = (name, detail) => bus.dispatchEvent(new CustomEvent(name, { detail }));

export function emitInEveryTab(name) {
  emit(name);
  otherTabs.postMessage(name);
}

export const on = (name, listener, options) =>
  bus.addEventListener(name, ({ detail }) => listener(detail), options);

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
