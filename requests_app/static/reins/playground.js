import {feed} from "./feed.js";
import {Reins} from "./reins.js";

const reins = new Reins();
const form = document.querySelector("#playground");
const [turns, send, stop] = ["#turns", "#send", "#stop"].map((id) => form.querySelector(id));
const fields = form.elements;
const SETTINGS = ["model", "system", "temperature", "max_tokens", "message"];
const storageKey = `reins-playground-${form.dataset.user}`;
let chat = []; // each turn's role, text, thinking, record and what became of it
let controller = null;

/** The chat is kept for as long as the tab is open, so a reload loses nothing. */
function save() {
  const settings = Object.fromEntries(SETTINGS.map((name) => [name, fields[name].value]));
  try {
    sessionStorage.setItem(storageKey, JSON.stringify({chat, settings}));
  } catch {
    sessionStorage.removeItem(storageKey); // It is too long to keep, and an older part of it would mislead.
  }
}

function restore() {
  const saved = JSON.parse(sessionStorage.getItem(storageKey) ?? '{"chat": [], "settings": {}}');
  for (const [name, value] of Object.entries(saved.settings)) {
    if (name !== "model" || [...fields.model.options].some((option) => option.value === value)) fields[name].value = value;
  }
  for (const turn of saved.chat) addTurn(turn.isOpen ? {...turn, isOpen: false, about: "Stopped by a reload."} : turn);
}

/** Returns a function that changes the turn, and shows the change. */
function addTurn(turn) {
  const box = turns.querySelector("template").content.firstElementChild.cloneNode(true);
  const change = (changes) => {
    const isAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 60;
    Object.assign(turn, typeof changes === "function" ? changes(turn) : changes);
    box.className = `turn ${turn.role} ${turn.outcome ?? ""}`;
    for (const [part, text] of [[".text", turn.text], [".thinking", turn.thinking], [".about span", turn.about]]) {
      box.querySelector(part).textContent = text ?? "";
    }
    if (turn.id) Object.assign(box.querySelector("a"), {href: `${form.dataset.records}${turn.id}/`, hidden: false});
    if (isAtEnd) turns.scrollTop = turns.scrollHeight;
    return turn;
  };
  chat.push(turn);
  turns.append(box);
  change({});
  turns.scrollTop = turns.scrollHeight;
  return change;
}

/** The chat so far, without the questions that got no answer. */
function history() {
  const answered = chat.filter((turn, at) => (turn.role === "user" ? chat[at + 1] : turn)?.text);
  return answered.map(({role, text}) => ({role, content: text}));
}

function body(messages) {
  const system = fields.system.value ? [{role: "system", content: fields.system.value}] : [];
  const completes = "completes" in fields.model.selectedOptions[0].dataset;
  return {
    model: fields.model.value || null,
    temperature: fields.temperature.value ? Number(fields.temperature.value) : null,
    max_tokens: Number(fields.max_tokens.value) || -1,
    ...(completes ? {prompt: messages.at(-1).content} : {messages: [...system, ...messages]}),
  };
}

function describe({status, usage, finish_reasons}) {
  const count = `${usage.completion_tokens} token${usage.completion_tokens === 1 ? "" : "s"}`;
  if (status === "aborted") return {about: `Stopped after ${count}.`};
  if (finish_reasons.includes("length")) return {about: `Cut off at the token limit, after ${count}.`, outcome: "cut"};
  return {about: `Completed after ${count}.`};
}

async function reply(messages, signal) {
  const change = addTurn({role: "assistant", text: "", thinking: "", isOpen: true});
  try {
    const generation = reins.generate(body(messages), {signal});
    change({id: await generation.accepted, about: "Waiting for an engine…"});
    for await (const delta of generation) {
      change(({text, thinking}) => ({text: text + delta.text, thinking: thinking + (delta.reasoning ?? ""), about: ""}));
    }
    change(describe(await generation.done));
  } catch (error) {
    const said = error.message.replace(/`(\w+)`/g, (_, name) => `“${name.replaceAll("_", " ")}”`);
    const isSignedOut = error.code === "invalid_api_key"; // This page sends no key, so it is the login that has ended.
    change({about: isSignedOut ? "You are signed out. Sign in again, and this chat will still be here." : said, outcome: "failed"});
    if (isSignedOut) feed.restart();
  }
  return change({isOpen: false}).text;
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (controller) return;
  const question = fields.message.value;
  const messages = [...history(), {role: "user", content: question}];
  addTurn({role: "user", text: question});
  fields.message.value = "";
  controller = new AbortController();
  [send.hidden, stop.hidden] = [true, false];
  fields.message.focus();
  if (!(await reply(messages, controller.signal))) fields.message.value ||= question;
  controller = null;
  [send.hidden, stop.hidden] = [false, true];
});

// Stop takes the place of Send, so the second click of a double click on Send lands here.
stop.addEventListener("click", (event) => {
  if (event.detail < 2) controller?.abort();
  fields.message.focus();
});

form.querySelector("#clear").addEventListener("click", () => {
  controller?.abort();
  chat = [];
  turns.querySelectorAll(".turn").forEach((turn) => turn.remove());
});

form.addEventListener("keydown", (event) => {
  if (event.key === "Escape") controller?.abort();
  if (event.key === "Enter" && event.target === fields.message && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    if (!controller) form.requestSubmit();
  }
});

restore();
addEventListener("pagehide", save);
