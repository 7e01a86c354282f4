// Draws the list of conversations, and marks those in which a message has failed.

import { byId, drawList, element, setShown } from "./dom.js";
import { titleOf } from "./outbox.js";

export function drawConversations(list, outbox, openId) {
  // The server may never have heard of these.
  const unlisted = new Set(outbox.messages.map((each) => each.sessionId));
  for (const { id } of list.sessions) unlisted.delete(id);
  const local = [...unlisted].map((id) => ({ id, title: titleOf(outbox.of(id)[0].text) }));
  const items = [...local.reverse(), ...list.sessions].map(({ id, title }) => {
    return { id, title, isOpen: id === openId, warning: warningFor(outbox.of(id)) };
  });
  drawList(byId("conversations"), items, drawItem);
  setShown("more", list.hasMore, "new");
}

function warningFor(messages) {
  const failed = messages.filter((each) => each.state === "failed");
  if (!failed.length) return "";
  return failed.every((each) => each.mayHaveArrived) ? "May not have been sent" : "Not sent";
}

function drawItem({ id, title, isOpen, warning }) {
  const href = `#${new URLSearchParams({ session: id })}`;
  const link = element("a", { href, textContent: title, ariaCurrent: isOpen ? "page" : null });
  if (warning) link.append(element("small", { textContent: warning }));
  return element("li", {}, link);
}
