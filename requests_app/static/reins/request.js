// Keeps the page of a live request, a session or the batches up to date. A request's output streams over the websocket,
// and the rest is reloaded.

import {labelCells} from "./cells.js";
import {morph} from "./morph.js";
import {Reins} from "./reins.js";

const REFRESH_MS = 2000;
const streamed = document.querySelector("[data-stream]");

/** Returns whether the page may change again. */
async function refresh() {
  const page = new DOMParser().parseFromString(await (await fetch(location.href)).text(), "text/html");
  for (const part of document.querySelectorAll("[data-refreshed]")) {
    const fresh = page.getElementById(part.id);
    if (fresh) morph(part, fresh);
  }
  labelCells();
  return document.querySelector("[data-is-live]") !== null;
}

async function stream() {
  for await (const delta of new Reins().attach(streamed.dataset.stream)) {
    const turn = streamed.querySelectorAll(".output")[delta.index];
    for (const [selector, text] of [["[data-thinking]", delta.reasoning], ["[data-output]", delta.text]]) {
      const box = turn?.querySelector(selector);
      if (!box || !text) continue;
      if (!box.hasAttribute("data-streamed")) box.replaceChildren(); // The stream starts from the first token.
      box.setAttribute("data-streamed", "");
      box.append(text);
    }
  }
}

// An abort ends the stream with an error, and the reloaded details say why.
if (streamed) {
  stream().catch(() => {}).then(() => {
    for (const box of document.querySelectorAll("[data-streamed]")) box.removeAttribute("data-streamed");
    return refresh();
  }).catch(() => {});
}
for (let isLive = true, took = 0; isLive; ) {
  await new Promise((resolve) => setTimeout(resolve, Math.max(REFRESH_MS, 40 * took))); // A slow page is asked for less often.
  const started = performance.now();
  if (!document.hidden) isLive = await refresh().catch(() => true);
  took = Math.min(performance.now() - started, 500);
}
