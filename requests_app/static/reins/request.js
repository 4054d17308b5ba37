// Streams a live request's output into its page. The feed keeps the rest of the page up to date.

import {feed} from "./feed.js";
import {Reins} from "./reins.js";

async function stream(record) {
  for await (const delta of new Reins().attach(record.dataset.stream)) {
    const turn = record.querySelectorAll(".output")[delta.index];
    for (const [selector, text] of [["[data-thinking]", delta.reasoning], ["[data-output]", delta.text]]) {
      const box = turn?.querySelector(selector);
      if (!box || !text) continue;
      if (!box.hasAttribute("data-own")) box.replaceChildren(""); // The stream starts from the first token.
      box.setAttribute("data-own", "");
      box.firstChild.appendData(text);
    }
  }
}

// An abort or a sign-out ends the stream with an error, and the feed then says which it was.
await stream(document.querySelector("[data-stream]")).catch(() => {});
for (const box of document.querySelectorAll("[data-own]")) box.removeAttribute("data-own");
feed.restart();
