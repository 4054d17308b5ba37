import {Chart} from "./chart.js";
import {Feed} from "./feed.js";
import {compact, duration, minute, percent, whole} from "./formats.js";
import {List} from "./list.js";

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
  tokens: {...one("tokens", "tokens a second", "green"), ...counts},
  queued: {...one("queued", "longest queue", "amber"), ...counts},
  kv: {...one("kv", "fullest engine", "purple"), format: percent},
};

const charts = [...document.querySelectorAll("[data-chart]")].map((box) => {
  const options = CHARTS[box.dataset.chart];
  const open = (from, to) => {
    const query = new URLSearchParams({created_after: minute(from), created_before: minute(to), ...options.filters});
    return `${document.querySelector("#dashboard").dataset.requests}?${query}`;
  };
  return [new Chart(box, {...options, open}), options.points];
});

const span = () => document.querySelector("#span :checked").value;
const list = new List((rows) => feed.keep(rows));
const feed = new Feed({page: "dashboard", span: span()}, (frame) => {
  list.update(frame);
  for (const [chart, points] of frame.history ? charts : []) chart.draw({...frame.history, points: points(frame.history.series)});
});
document.querySelector("#span").onchange = () => {
  feed.query.span = span();
  feed.restart();
};
