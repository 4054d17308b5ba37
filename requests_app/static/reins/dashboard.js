import {Chart} from "./chart.js";
import {feed} from "./feed.js";
import {compact, duration, minute, percent, whole} from "./formats.js";
import "./list.js";

const counts = {format: whole, axis: compact, counts: true};
const one = (name, label, colour) => ({series: [{label, colour}], points: (history) => [history[name]]});
const CHARTS = {
  requests: {
    ...counts,
    bars: true,
    series: [{label: "live or completed", colour: "blue"}, {label: "aborted", colour: "amber"}, {label: "errors", colour: "red"}],
    points({requests, aborted, failed, rejected}) {
      const errors = failed.map((count, at) => count + rejected[at]);
      return [requests.map((count, at) => count - aborted[at] - errors[at]), aborted, errors];
    },
  },
  errors: {
    ...counts,
    bars: true,
    series: [{label: "failed", colour: "red"}, {label: "rejected", colour: "purple"}],
    points: ({failed, rejected}) => [failed, rejected],
    filters: {status: "failed,rejected"},
  },
  "first-token": {...one("first_token", "mean", "teal"), format: duration, axis: (value) => (value ? duration(value) : "0")},
  output: {...one("output", "tokens out", "green"), ...counts, bars: true},
  tokens: {...one("tokens", "tokens a second", "green"), ...counts, ofEngines: true},
  queued: {...one("queued", "longest queue", "amber"), ...counts, ofEngines: true},
  kv: {...one("kv", "fullest engine", "purple"), format: percent, ofEngines: true},
};

const charts = [...document.querySelectorAll("[data-chart]")].map((box) => {
  const options = CHARTS[box.dataset.chart];
  const {requests, liveThen} = document.querySelector("#dashboard").dataset;
  // An engine's figures come from the requests that ran or waited then, whenever those were created.
  const open = (from, to) =>
    options.ofEngines
      ? `${liveThen}?${new URLSearchParams({ended_after: minute(from), created_before: minute(to)})}`
      : `${requests}?${new URLSearchParams({created_after: minute(from), created_before: minute(to), ...options.filters})}`;
  return [new Chart(box, {...options, open}), options.points];
});

feed.addEventListener("frame", ({detail: {history}}) => {
  for (const [chart, points] of history ? charts : []) chart.draw({...history, points: points(history.series)});
});
document.querySelector("#span").addEventListener("change", ({target}) => {
  history.replaceState(history.state, "", `?span=${target.value}`);
  feed.restart();
});
