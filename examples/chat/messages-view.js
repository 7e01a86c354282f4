// Draws the open conversation's rows, and carries out what their buttons offer.

import { emit } from "./bus.js";
import { byId, drawList, element, keepingPlace, setShown } from "./dom.js";
import { rowsOf } from "./transcript.js";

const LABELS = {
  yes: "Yes",
  no: "No",
  retry: "Try again",
  discard: "Discard",
  correct: "Answer this instead",
  withdraw: "Withdraw",
};

export class MessagesView {
  #conversation;
  #outbox;
  /** The rows that a screen reader has had, or null until the conversation is loaded. */
  #heard;

  constructor(conversation, outbox) {
    [this.#conversation, this.#outbox] = [conversation, outbox];
    this.#heard = outbox.isUncreated(conversation?.id) ? new Set() : null;
    byId("messages").replaceChildren();
    byId("announcer").replaceChildren();
  }

  draw() {
    const conversation = this.#conversation;
    const rows = conversation ? [...rowsOf(conversation, this.#outbox.of(conversation.id))] : [];
    keepingPlace(byId("scroller"), byId("messages"), () => {
      setShown("empty", !conversation);
      setShown("earlier", conversation?.hasEarlier, "scroller");
      drawList(byId("messages"), rows, (row) => this.#drawRow(row));
    });
    if (conversation?.isLoaded) this.#announceNew(rows);
  }

  /** Only what follows the last row heard, which leaves out earlier pages. */
  #announceNew(rows) {
    const spoken = rows.filter((row) => (row.kind === "agent" && !row.isBusy) || row.isEnding);
    const keys = spoken.map(({ id, isEnding }) => `${id} ${isEnding}`);
    if (this.#heard) {
      const news = spoken.slice(keys.findLastIndex((key) => this.#heard.has(key)) + 1);
      for (const { text } of news) emit("announce", text);
    }
    this.#heard = new Set(keys);
  }

  #drawRow(row) {
    const { kind, text, status, isBusy, actions = [] } = row;
    if (kind === "file") return this.#drawFile(row);
    const item = element("li", { className: kind, ariaBusy: isBusy ? "true" : null });
    if (!kind.startsWith("note")) {
      const speaker = kind === "agent" ? "Agent: " : "You: ";
      item.append(element("span", { className: "unseen", textContent: speaker }));
    }
    item.append(element("p", { dir: "auto", textContent: text }));
    if (status) item.append(element("small", { textContent: status }));
    const buttons = actions.map((action) => {
      const onclick = () => {
        this.#act(action, row);
        byId("text").focus();
      };
      return element("button", { textContent: LABELS[action], onclick });
    });
    if (buttons.length) item.append(element("div", { className: "actions" }, ...buttons));
    return item;
  }

  async #act(action, { id, runAhead }) {
    const [conversation, outbox] = [this.#conversation, this.#outbox];
    if (action === "yes" || action === "no") {
      return outbox.answer(conversation.id, id, action === "yes");
    }
    if (action === "correct") return conversation.cancel(runAhead);
    const message = outbox.messages.find((each) => each.key === id);
    if (!message) return;
    if (action === "retry") return outbox.retry(message);
    const failure = "The message may not have been withdrawn.";
    if (action === "discard" || (await conversation.cancel(message.runId, failure))) {
      outbox.remove(message);
    }
  }

  /** A file is read each time it is opened, so closing and opening it is how to try again. */
  #drawFile({ text: name, version }) {
    const content = element("pre", { dir: "auto" });
    const details = element("details", {}, element("summary", { textContent: name }), content);
    details.ontoggle = async () => {
      if (!details.open) return;
      content.textContent = "Loading…";
      content.textContent = await this.#conversation.readFile(name, version).then(
        (part) => part.text ?? "This page shows only text files.",
        (error) => `The file was not loaded. ${error.message}`,
      );
    };
    return element("li", { className: "file" }, details);
  }
}
