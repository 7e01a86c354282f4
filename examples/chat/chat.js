// Puts the page together, and answers the keyboard and the fixed buttons.

import { emit, on } from "./bus.js";
import { connection, replicas } from "./connection.js";
import { ConversationList } from "./conversation-list.js";
import { Conversation } from "./conversation.js";
import { byId, element, setShown, setText } from "./dom.js";
import { DOUBLE_CLICK_MS, ignoreSecondClicks, ignoreSecondEnters } from "./double-click.js";
import { app, logIn, user } from "./identity.js";
import { drawConversations } from "./list-view.js";
import { MessagesView } from "./messages-view.js";
import { Outbox } from "./outbox.js";
import { load, save } from "./storage.js";
import { keepInStep } from "./sync.js";

const STATES = { connecting: "Connecting…", down: "Reconnecting…", login: "Not logged in" };
const OUTAGE = "The service is not available. Trying again…";

const list = new ConversationList();
const outbox = new Outbox();
/** The open conversation, or null until a new one gets its first message. */
let conversation = null;
let messagesView;

const draftName = () => `draft ${conversation?.id ?? ""}`;

function draw() {
  drawStatus();
  drawConversations(list, outbox, conversation?.id);
  messagesView.draw();
  setShown("stop", conversation?.running);
  const hint = conversation?.running
    ? "A new message waits for this reply. Esc stops the reply."
    : "Enter sends. Shift+Enter starts a new line.";
  setText("hint", hint);
}

function drawStatus() {
  const { state, replica } = connection;
  const connected = replicas.length > 1 ? `Connected to replica ${replica + 1}` : "Connected";
  setText("connection", STATES[state] ?? connected);
  setShown("login", state === "login");
  // With no connection every read fails, and for the one reason.
  const isConnected = state === "connected";
  const readProblem = state === "down" ? OUTAGE : isConnected && conversation?.readProblem;
  setText("problem", [conversation?.actionProblem, readProblem].filter(Boolean).join(" "));
  setText("list-problem", isConnected ? list.problem : "");
}

function show(id) {
  conversation?.close();
  conversation = id ? new Conversation(id) : null;
  messagesView = new MessagesView(conversation, outbox);
  byId("text").value = load(draftName()) ?? "";
  byId("text").focus();
  draw();
  emit("stale");
}

const showLocation = () => show(new URLSearchParams(location.hash.slice(1)).get("session"));

function send() {
  const text = byId("text").value.trim();
  byId("text").focus();
  if (!text) return;
  byId("text").value = "";
  save(draftName(), "");
  if (!conversation) {
    show(outbox.newSession());
    history.pushState(null, "", `#session=${conversation.id}`);
  }
  outbox.send(conversation.id, text);
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
}

function stop() {
  if (conversation?.running) conversation.cancel(conversation.running.id);
}

let nextDraw;
on("change", () => {
  cancelAnimationFrame(nextDraw);
  nextDraw = requestAnimationFrame(draw);
});
on("announce", (text) => byId("announcer").append(element("p", { textContent: text })));

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
byId("text").oninput = () => save(draftName(), byId("text").value);
byId("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
let lastEscape = -Infinity;
document.onkeydown = (event) => {
  if (event.key !== "Escape" || event.isComposing || event.repeat) return;
  // A second press would stop the reply to the next message in the queue.
  if (event.timeStamp - lastEscape < DOUBLE_CLICK_MS || !conversation?.running) return;
  lastEscape = event.timeStamp;
  stop();
};
byId("login").onsubmit = (event) => {
  event.preventDefault();
  logIn(byId("token").value.trim());
};
byId("stop").onclick = stop;
byId("more").onclick = () => list.showMore();
byId("earlier").onclick = () => conversation.readEarlier();
window.onhashchange = showLocation;
ignoreSecondClicks();
ignoreSecondEnters(byId("text"));

document.title = byId("title").textContent = `${app} · ${user}`;
showLocation();
keepInStep(list, outbox, () => conversation);
