// The page's connection to the server's feed. It replaces the parts of the page that a frame names.

import {morphChildren, parse} from "./morph.js";

const UNAUTHORIZED = 4401;
const GRACE_MS = 8000;

export class Feed {
  #socket = null;
  #timer = null;
  #said = null;

  /** `onFrame` gets each frame after its parts are in place. A hidden tab has no connection, and so costs nothing. */
  constructor(query, onFrame = () => {}) {
    Object.assign(this, {query, onFrame});
    document.addEventListener("visibilitychange", () => this.restart());
    this.restart();
  }

  restart() {
    this.#close();
    if (document.hidden) return;
    const path = document.querySelector("#notices").dataset.socket;
    const socket = new WebSocket(`${location.origin.replace(/^http/, "ws")}${path}?${new URLSearchParams(this.query)}`);
    this.#socket = socket;
    this.#expectWithin(0);
    socket.onopen = () => this.#said && socket.send(this.#said);
    socket.onclose = ({code}) => this.#lost(code);
    socket.onmessage = ({data}) => this.#show(JSON.parse(data));
  }

  /** Tells the server which rows are selected, now and after each reconnection. */
  keep(rows) {
    this.#said = JSON.stringify(rows);
    if (this.#socket?.readyState === WebSocket.OPEN) this.#socket.send(this.#said);
  }

  #show(frame) {
    this.#expectWithin(frame.wait ?? 1);
    report(frame.error?.message, frame.wait);
    if (frame.error) return;
    for (const [id, html] of Object.entries(frame.parts)) {
      const part = document.getElementById(id);
      if (part) morphChildren(part, parse(html));
    }
    this.onFrame(frame);
  }

  #expectWithin(seconds) {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#lost(), 1000 * seconds + GRACE_MS);
  }

  #lost(code) {
    this.#close();
    if (code === UNAUTHORIZED) return report("Signed out. Reload the page.");
    report("The connection was lost. Trying again…");
    this.#timer = setTimeout(() => this.restart(), 1000);
  }

  #close() {
    clearTimeout(this.#timer);
    if (!this.#socket) return;
    this.#socket.onclose = this.#socket.onmessage = null;
    this.#socket.close();
  }
}

/** While the connection has a problem the figures are dimmed, so that nobody takes them as current. */
function report(problem, wait) {
  const link = document.querySelector("#link");
  const text = problem ?? (wait > 5 ? "Updating slowly, to spare the server" : "Updating live");
  if (link && link.textContent !== text) link.textContent = text;
  link?.classList.toggle("down", Boolean(problem));
  document.querySelector("[data-live]")?.classList.toggle("stale", Boolean(problem));
}
