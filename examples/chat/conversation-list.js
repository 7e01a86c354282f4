// The user's conversations, the most recently updated first.

import { getPages, sessionsPath } from "./api.js";
import { emit } from "./bus.js";
import { Refusal } from "./connection.js";

const STEP = 15;
const LARGEST_PAGE = 1000;

export class ConversationList {
  sessions = [];
  hasMore = false;
  problem = "";

  #wanted = STEP;

  /** Always from the top, as any of them may have moved or gone. Gives whether it could. */
  async read() {
    const path = `${sessionsPath}?limit=${Math.min(this.#wanted, LARGEST_PAGE)}`;
    try {
      const { items, next } = await getPages(path, (items) => items.length >= this.#wanted);
      this.sessions = items.map(({ id, state, lastUpdateTime }) => {
        return { id, title: `${state?.title ?? id}`, lastUpdateTime };
      });
      [this.hasMore, this.problem] = [Boolean(next), ""];
    } catch (error) {
      this.problem = `The list was not loaded. ${error instanceof Refusal ? error.message : ""}`;
    }
    return !this.problem;
  }

  showMore() {
    this.#wanted = this.sessions.length + STEP;
    emit("stale");
  }

  find(id) {
    return this.sessions.find((each) => each.id === id);
  }
}
