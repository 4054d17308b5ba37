import {Chart} from "./chart.js";
import {amount, compact, minute, whole} from "./formats.js";

const COLOURS = ["blue", "green", "amber", "purple", "teal", "red", "grey"];
const usage = JSON.parse(document.querySelector("#usage").textContent);
const series = usage.labels.map((label, index) => ({label, colour: COLOURS[index]}));

/** The requests of one day, but only those inside the report's own period. */
function open(from, to) {
  const address = new URL(usage.link, location);
  for (const [name, time, choose] of [["created_after", from, Math.max], ["created_before", to, Math.min]]) {
    const bound = Date.parse(address.searchParams.get(name)) / 1000;
    if (!bound || choose(bound, time) === time) address.searchParams.set(name, minute(time));
  }
  return address;
}

for (const [name, options] of Object.entries({tokens: {format: whole, axis: compact, counts: true}, cost: {format: amount}})) {
  const chart = new Chart(document.querySelector(`[data-chart=${name}]`), {...options, series, bars: true, legend: true, open});
  chart.draw({...usage, points: usage[name]});
}
