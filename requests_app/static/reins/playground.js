import {Reins} from "./reins.js";

const reins = new Reins();
const form = document.querySelector("#playground");
const [turns, send, stop] = ["#turns", "#send", "#stop"].map((id) => form.querySelector(id));
const fields = form.elements;
let history = [];
let controller = null;

function addTurn(role, text = "") {
  const turn = turns.querySelector("template").content.firstElementChild.cloneNode(true);
  turn.classList.add(role);
  turn.querySelector(".text").textContent = text;
  turns.append(turn);
  turns.scrollTop = turns.scrollHeight;
  return turn;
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

async function reply(messages, signal) {
  const turn = addTurn("assistant");
  const [thinking, text, about, link] = [".thinking", ".text", ".about span", "a"].map((p) => turn.querySelector(p));
  try {
    const generation = reins.generate(body(messages), {signal});
    Object.assign(link, {href: `${form.dataset.records}${await generation.accepted}/`, hidden: false});
    about.textContent = "Waiting for an engine…";
    for await (const delta of generation) {
      const isAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 60;
      about.textContent = "";
      thinking.append(delta.reasoning ?? "");
      text.append(delta.text);
      if (isAtEnd) turns.scrollTop = turns.scrollHeight;
    }
    const {status, usage} = await generation.done;
    about.textContent = `${status === "aborted" ? "Stopped" : "Completed"} after ${usage.completion_tokens} tokens.`;
  } catch (error) {
    turn.classList.add("failed");
    about.textContent = error.message;
  }
  return text.textContent;
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (controller) return;
  const [conversation, question] = [history, {role: "user", content: fields.message.value}];
  addTurn("user", question.content);
  fields.message.value = "";
  controller = new AbortController();
  [send.hidden, stop.hidden] = [true, false];
  fields.message.focus();
  const content = await reply([...conversation, question], controller.signal);
  if (content) conversation.push(question, {role: "assistant", content});
  else fields.message.value ||= question.content;
  controller = null;
  [send.hidden, stop.hidden] = [false, true];
});

stop.addEventListener("click", () => {
  controller?.abort();
  fields.message.focus();
});

form.querySelector("#clear").addEventListener("click", () => {
  controller?.abort();
  history = [];
  turns.querySelectorAll(".turn").forEach((turn) => turn.remove());
});

form.addEventListener("keydown", (event) => {
  if (event.key === "Escape") controller?.abort();
  if (event.key === "Enter" && event.target === fields.message && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    if (!controller) form.requestSubmit();
  }
});
