// The page's one connection to the server. It keeps every `[data-live]` part up to date, and says so when it cannot.

import {morphChildren, parse} from "./morph.js";

const GRACE_MS = 8000;
const RETRY_MS = {lost: 1000, refused: 3000};
const banner = document.querySelector("#connection");
const csrfCookie = () => document.cookie.match(/(?:^|; )reins_csrftoken=([^;]*)/)?.[1];

/** It fires a `frame` event after each frame's parts are in place. A hidden tab has no connection, and costs nothing. */
class Feed extends EventTarget {
  #socket = null;
  #timer = null;
  #kept = null;
  #csrf = csrfCookie();
  /** What is wrong, as "lost", "signed-out" or "refused", or null. */
  problem = null;

  start() {
    if (!banner) return;
    const catchUp = () => {
      document.body.classList.add("stale");
      this.restart();
    };
    document.addEventListener("visibilitychange", catchUp);
    addEventListener("pageshow", (event) => event.persisted && catchUp());
    addEventListener("pagehide", () => this.#close());
    addEventListener("offline", () => this.lose());
    this.restart({fresh: 1});
  }

  /** The server sends every part again, but it waits a moment if the page is `fresh` from loading. */
  restart(options = {}) {
    this.#close();
    if (document.hidden) return;
    const page = document.querySelector("[data-feed]")?.dataset.feed ?? (document.querySelector("[data-live]") ? "parts" : "notices");
    const query = new URLSearchParams({page, path: location.pathname, list: location.search.slice(1), viewer: banner.dataset.viewer, ...options});
    const socket = (this.#socket = new WebSocket(`${location.origin.replace(/^http/, "ws")}${banner.dataset.socket}?${query}`));
    this.#expectWithin(0);
    socket.onopen = () => this.#kept && socket.send(this.#kept);
    socket.onclose = () => this.lose();
    socket.onmessage = ({data}) => this.#show(JSON.parse(data));
  }

  /** Tells the server which requests are selected, now and after each reconnection. */
  keep(rows) {
    this.#kept = JSON.stringify(rows);
    if (this.#socket?.readyState === WebSocket.OPEN) this.#socket.send(this.#kept);
  }

  lose() {
    this.#report("lost", "The connection was lost, so this page may be out of date. Trying again…");
    this.#retry(RETRY_MS.lost);
  }

  #show(frame) {
    if (frame.error) {
      this.#report(frame.error.code === "invalid_api_key" ? "signed-out" : "refused", frame.error.message);
      return this.#retry(RETRY_MS.refused);
    }
    this.#expectWithin(frame.wait);
    for (const [id, html] of Object.entries(frame.parts)) {
      const part = document.getElementById(id);
      if (part) morphChildren(part, parse(html));
    }
    this.#report(null, "", frame.wait > 5 ? "Updating slowly" : "Updating live");
    this.#renewTokens();
    this.dispatchEvent(new CustomEvent("frame", {detail: frame}));
  }

  /** The feed's own forms have no CSRF token. And signing in again in another tab changes the secret of all of them. */
  #renewTokens() {
    const [before, secret] = [this.#csrf, (this.#csrf = csrfCookie())];
    for (const token of document.querySelectorAll("[name=csrfmiddlewaretoken]")) {
      if (secret !== before || token.value === "-") token.value = secret;
    }
  }

  /** While there is a problem the live parts are dimmed, so that nobody takes them as current. */
  #report(problem, message, state = "Not updating") {
    this.problem = problem;
    for (const [element, text] of [[banner.querySelector("span"), message], [document.querySelector("#link"), state]]) {
      if (element && element.textContent !== text) element.textContent = text;
    }
    banner.dataset.problem = problem ?? "";
    document.body.classList.toggle("stale", Boolean(problem));
  }

  #expectWithin(seconds) {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.lose(), 1000 * seconds + GRACE_MS);
  }

  #retry(delay) {
    this.#close();
    this.#timer = setTimeout(() => this.restart(), delay);
  }

  #close() {
    clearTimeout(this.#timer);
    if (!this.#socket) return;
    this.#socket.onclose = this.#socket.onmessage = null;
    this.#socket.close();
  }
}

export const feed = new Feed();
