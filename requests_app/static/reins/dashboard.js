import {Chart} from "./chart.js";

const UNAUTHORIZED = 4401;
const TIMEOUT_MS = 8000;
const $ = (selector, within = document) => within.querySelector(selector);
const [dashboard, dialog] = [$("#dashboard"), $("dialog")];
const urls = dashboard.dataset;

const orNone = (format) => (value) => (value === null ? "–" : format(value));
const whole = orNone((value) => Math.round(value).toLocaleString("en"));
const percent = orNone((share) => `${(100 * share).toFixed(share && share < 0.1 ? 1 : 0)}%`);
const time = orNone((s) => (s < 1 ? `${whole(1000 * s)} ms` : s < 100 ? `${s.toFixed(1)} s` : `${whole(s / 60)} min`));
const shortName = (model) => model.split("/").at(-1);

const formats = {tokens: whole, first_token: time, queued: whole, kv: percent};
const charts = Object.entries(formats).map(([name, format]) => [name, new Chart($(`[data-chart=${name}]`), format)]);
let history = null;

/** Updates rows in place, and keeps their order while they have the pointer or the focus, so that no button moves away. */
function list(container, items, keyOf, fill) {
  const rows = new Map([...container.children].filter((row) => row.key).map((row) => [row.key, row]));
  const isInUse = container.matches(":hover, :focus-within");
  for (const item of items) {
    const key = keyOf(item);
    const row = rows.get(key) ?? Object.assign($("template", container).content.firstElementChild.cloneNode(true), {key});
    if (!rows.delete(key) || !isInUse) container.append(row);
    for (const [name, text] of Object.entries(fill(item, row))) {
      const field = $(`[data-field=${name}]`, row);
      if (field.textContent !== (text ?? "")) field.textContent = text;
      if (field.matches(".status")) field.className = `status ${text}`;
    }
  }
  for (const row of rows.values()) row.remove();
}

function bindButton(row, action, label, onclick, hidden = false) {
  const button = $(`[data-do=${action}]`, row);
  if (button) Object.assign(button, {onclick, hidden, ariaLabel: label});
}

function ask(question, address, {scope = "", name = ""} = {}) {
  const form = $("form", dialog);
  const verb = question.split(" ")[0];
  form.reset();
  form.action = address;
  [form.elements.scope.value, form.elements.name.value] = [scope, name ?? ""];
  $("#question").textContent = `${question}?`;
  Object.assign($("#confirm"), {textContent: verb, className: verb === "Abort" ? "danger" : "main"});
  dialog.showModal();
}

function show(now) {
  const sum = (name) => now.engines.reduce((total, engine) => total + engine[name], 0);
  const isPaused = (scope, name) => now.pauses.some((pause) => pause.scope === scope && pause.name === name);
  const bindPause = (row, scope, name) =>
    bindButton(row, "pause", `Pause ${name}`, () => ask(`Pause ${name}`, urls.pause, {scope, name}), isPaused(scope, name));

  $("#rate").textContent = whole(now.tokens_per_second);
  $("#first-token").textContent = time(now.first_token_seconds);
  $("#queued").textContent = whole(now.queued);
  $("#kv").textContent = percent(sum("kv_tokens_total") ? sum("kv_tokens_used") / sum("kv_tokens_total") : null);
  const more = now.running + now.queued > now.requests.length ? `; the first ${now.requests.length} are listed` : "";
  $("#live-count").textContent = `${whole(now.running)} running, ${whole(now.queued)} queued${more}`;

  list($("#pauses"), now.pauses, (pause) => `${pause.scope} ${pause.name}`, (pause, row) => {
    const what = pause.name === null ? "everyone" : `${pause.scope} ${pause.name}`;
    bindButton(row, "resume", `Resume ${what}`, () => ask(`Resume ${what}`, urls.resume, pause));
    return {what: `Paused: ${what}`, why: `by ${pause.actor}${pause.note && `: ${pause.note}`}`};
  });
  list($("#engines"), now.engines, (engine) => engine.public_id, (engine, row) => {
    bindPause(row, "engine", engine.public_id);
    $(".bar span", row).style.width = `${(100 * engine.kv_tokens_used) / (engine.kv_tokens_total || 1)}%`;
    return {
      model: shortName(engine.model),
      where: [engine.public_id, engine.device, engine.host].filter(Boolean).join(" · "),
      aliases: engine.aliases?.length ? `also ${engine.aliases.join(", ")}` : "",
      state: engine.state,
      error: engine.error ?? "",
      sequences: whole(engine.sequences),
      kv: engine.kv_tokens_total ? `${whole(engine.kv_tokens_used)} of ${whole(engine.kv_tokens_total)}` : "",
    };
  });
  list($("#users"), now.users, (user) => user.name, ({name, running, queued, tokens}, row) => {
    const query = new URLSearchParams({user: name});
    $("a", row).href = `${urls.requests}?${query}`;
    bindPause(row, "user", name);
    bindButton(row, "stop", `Abort the requests of ${name}`, () => location.assign(`${urls.requests}abort/?${query}`));
    return {name, running: whole(running), queued: whole(queued), tokens: whole(tokens)};
  });
  list($("#requests"), now.requests, (request) => request.public_id, (request, row) => {
    const {public_id: id, label, status, owner, end_user} = request;
    $("a", row).href = `${urls.requests}${id}/change/`;
    bindButton(row, "abort", `Abort ${id}`, () => ask(`Abort ${id} of ${owner}`, `${urls.requests}${id}/abort/`));
    return {
      ...{id, label, status, owner, end_user},
      model: shortName(request.model),
      prompt_tokens: whole(request.prompt_tokens),
      completion_tokens: whole(request.completion_tokens),
      age: time(request.age),
    };
  });
  history = now.history ?? history;
  if (now.history) drawCharts();
}

function drawCharts() {
  const span = history?.[$("#span :checked").value];
  if (span) for (const [name, chart] of charts) chart.draw({...span, points: span.charts[name]});
}

/** Shows the connection's state. While it has a problem the figures are dimmed, so that nobody takes them as current. */
function showConnection(problem) {
  if ($("#link").textContent !== (problem ?? "Live")) $("#link").textContent = problem ?? "Live";
  $("#link").classList.toggle("down", Boolean(problem));
  dashboard.classList.toggle("stale", Boolean(problem));
}

function connect() {
  const socket = new WebSocket(`${location.origin.replace(/^http/, "ws")}${urls.socket}`);
  const lost = ({code} = {}) => {
    clearTimeout(timeout);
    socket.onclose = socket.onmessage = null;
    socket.close();
    if (code === UNAUTHORIZED) return showConnection("Signed out. Reload the page.");
    showConnection("The connection was lost. Trying again…");
    setTimeout(connect, 1000);
  };
  let timeout = setTimeout(lost, TIMEOUT_MS);
  socket.onclose = lost;
  socket.onmessage = ({data}) => {
    const frame = JSON.parse(data);
    clearTimeout(timeout);
    timeout = setTimeout(lost, TIMEOUT_MS);
    showConnection(frame.error?.message);
    if (!frame.error) show(frame);
  };
}

$("#span").onchange = drawCharts;
$("#cancel").onclick = () => dialog.close();
connect();
