// A live request's page: its output streams over the websocket, and its other details are reloaded every few seconds.

import {Reins} from "./reins.js";

const REFRESH_MS = 2000;
const outputs = document.querySelectorAll("[data-output]");

async function refresh() {
  const page = new DOMParser().parseFromString(await (await fetch(location.href)).text(), "text/html");
  if (!page.querySelector("#facts")) return true;
  const isLive = page.querySelector("h1 .status:is(.queued, .running)") !== null;
  for (const part of ["h1", "#facts", "[data-count]", "[data-others]", ...(isLive ? [] : [".object-tools"])]) {
    const fresh = page.querySelectorAll(part);
    document.querySelectorAll(part).forEach((old, index) => old.replaceWith(fresh[index] ?? old));
  }
  return isLive;
}

async function stream() {
  const started = new Set();
  for await (const delta of new Reins().attach(document.querySelector(".record").dataset.id)) {
    const output = outputs[delta.index];
    if (!output) continue;
    const isAtEnd = output.scrollHeight - output.scrollTop - output.clientHeight < 40;
    if (!started.has(delta.index)) output.replaceChildren();
    started.add(delta.index);
    output.append(delta.text);
    if (isAtEnd) output.scrollTop = output.scrollHeight;
  }
}

// An abort ends the stream with an error, and the reloaded details say why.
if (outputs.length) stream().catch(() => {}).then(refresh);
do {
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
} while (await refresh().catch(() => true));
