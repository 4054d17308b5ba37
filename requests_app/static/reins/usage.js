import {Chart} from "./chart.js";
import {feed} from "./feed.js";
import {amount, compact, minute, whole} from "./formats.js";

const COLOURS = ["blue", "green", "amber", "purple", "teal", "red", "grey"];
const FIGURES = {tokens: {format: whole, axis: compact, counts: true}, cost: {format: amount}};
let usage = null;
const charts = {};

/** The requests of one day, but only those inside the report's own period. */
function open(from, to) {
  const address = new URL(usage.link, location);
  for (const [name, time, choose] of [["created_after", from, Math.max], ["created_before", to, Math.min]]) {
    const bound = Date.parse(address.searchParams.get(name)) / 1000;
    if (!bound || choose(bound, time) === time) address.searchParams.set(name, minute(time));
  }
  return address;
}

/** A chart is made again only when its series change, so that it keeps the point that is being looked at. */
function draw() {
  const before = usage;
  usage = JSON.parse(document.querySelector("#usage").textContent);
  document.querySelector("#charts").hidden = !usage;
  if (!usage) return;
  if (JSON.stringify(usage.labels) !== JSON.stringify(before?.labels)) {
    const series = usage.labels.map((label, index) => ({label, colour: COLOURS[index]}));
    for (const [name, options] of Object.entries(FIGURES)) {
      const old = document.querySelector(`[data-chart=${name}]`);
      const box = old.cloneNode();
      old.replaceWith(box);
      charts[name] = new Chart(box, {...options, series, bars: true, legend: true, open});
    }
  }
  for (const name in charts) charts[name].draw({...usage, points: usage[name]});
}

draw();
feed.addEventListener("frame", ({detail}) => "report" in detail.parts && draw());
