// The live list of requests. The feed sends its rows one by one, and only those that have changed.

import {feed} from "./feed.js";
import {duration} from "./formats.js";
import {arrangeRows, morph, parse} from "./morph.js";

const body = document.querySelector("#requests");
let wanted = [];
let clockOffset = null;

feed.addEventListener("frame", ({detail: {order, rows, now}}) => {
  clockOffset = now - Date.now() / 1000;
  const known = new Map([...wanted, ...body.children].map((row) => [row.dataset.key, row]));
  for (const [key, html] of Object.entries(rows)) {
    const fresh = parse(html).firstElementChild;
    if (known.has(key)) morph(known.get(key), fresh);
    else known.set(key, fresh);
  }
  // The server takes a ticked row as known, and the page may have dropped it just after its tick was removed.
  if (!order.every((key) => known.has(String(key)))) return feed.restart();
  wanted = order.map((key) => known.get(String(key)));
  arrangeRows(body, wanted);
});

setInterval(() => {
  for (const age of clockOffset === null || feed.problem ? [] : body.querySelectorAll("[data-since]")) {
    age.firstChild.data = duration(Math.max(0, Date.now() / 1000 + clockOffset - age.dataset.since));
  }
}, 500);
