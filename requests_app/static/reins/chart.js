// A chart over time, drawn by uPlot. The pointer or the arrow keys show a point's values, and a click or Enter opens it.

import {minute} from "./formats.js";

const DAY = 86400;
const WHOLE_STEPS = Array.from({length: 13}, (_, power) => [1, 2, 5].map((digit) => digit * 10 ** power)).flat();

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), {className});
  made.append(...children);
  return made;
}

function swatch(colour) {
  const made = element("i", "swatch");
  made.style.setProperty("--hue", `var(--${colour})`);
  return made;
}

export class Chart {
  #plot = null;
  #data = null;
  #shown = null; // the point whose values are shown

  /**
   * `series` is a list of {label, colour}, and with `bars` they are stacked. `format` writes a value, and `axis` a value
   * on the axis. `open` gets the start and the end of a point, and returns the address of its requests.
   */
  constructor(box, {series, format, axis = format, bars = false, counts = false, legend = false, open}) {
    Object.assign(this, {box, series, format, axis, bars, counts, open, tip: element("div", "tip")});
    const help = "Arrow keys step through the points, and Enter opens the requests of one.";
    Object.assign(box, {tabIndex: 0, role: "group", ariaLabel: `Chart: ${box.dataset.name}. ${help}`});
    this.tip.role = "status";
    box.append(this.tip);
    if (legend) box.append(element("div", "legend", ...series.map((each) => element("span", "", swatch(each.colour), element("div", "name line", each.label)))));
    box.onkeydown = (event) => this.#press(event);
    box.onblur = () => this.#plot?.setCursor({left: -10, top: -10});
    new ResizeObserver(() => this.#plot?.setSize(this.#size())).observe(box);
    const recolour = () => this.#plot?.redraw(true, true);
    new MutationObserver(recolour).observe(document.documentElement, {attributeFilter: ["data-theme"]});
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", recolour);
  }

  /** `points` has a list for each series. A point is null where nothing was measured. */
  draw({start, step, points}) {
    this.#data = {start, step, points};
    const times = points[0].map((_, index) => start + index * step);
    const stacked = (count) => times.map((_, index) => points.slice(0, count + 1).reduce((sum, each) => sum + each[index], 0));
    // The tallest bars are drawn first, and the others over them.
    const data = [times, ...(this.bars ? points.map((_, count) => stacked(count)).reverse() : points)];
    if (this.#plot) return this.#plot.setData(data);
    this.#plot = new uPlot(this.#options(), data, (plot, ready) => {
      this.box.prepend(plot.root);
      ready();
    });
    this.#plot.over.addEventListener("click", () => this.#open());
  }

  #size() {
    return {width: this.box.clientWidth, height: parseInt(getComputedStyle(this.box).getPropertyValue("--height"))};
  }

  /** A canvas cannot use a CSS variable, so the page resolves it. */
  #colour(name, opacity = 1) {
    return () => {
      this.box.style.outlineColor = `var(--${name})`;
      const [red, green, blue] = getComputedStyle(this.box).outlineColor.match(/[\d.]+/g);
      this.box.style.outlineColor = "";
      return `rgb(${red} ${green} ${blue} / ${opacity})`;
    };
  }

  #options() {
    const shared = {stroke: this.#colour("body-quiet-color"), font: `11px ${getComputedStyle(this.box).fontFamily}`, ticks: {show: false}};
    const label = (time) => (this.#data.step < DAY ? minute(time).slice(11) : minute(time).slice(5, 10));
    const look = ({colour}) =>
      this.bars
        ? {fill: this.#colour(colour), width: 0, paths: uPlot.paths.bars({size: [0.8, 48, 1]}), points: {show: false}}
        : {stroke: this.#colour(colour), fill: this.#colour(colour, 0.14), width: 1.5, points: this.#lonePoints(colour)};
    return {
      ...this.#size(),
      padding: [8, 14, 0, 0],
      tzDate: (time) => uPlot.tzDate(new Date(1000 * time), "Etc/UTC"),
      legend: {show: false},
      cursor: {y: false, points: {show: false}, drag: {x: false, y: false}},
      scales: {
        x: {range: (_, first, last) => [first - this.#data.step / 2, last + this.#data.step / 2]},
        y: {range: (_, least, most) => [0, most ? 1.08 * most : 1]},
      },
      axes: [
        {
          ...shared,
          size: 22,
          space: 60,
          grid: {show: false},
          incrs: [300, 600, 900, 1800, 7200, 10800, 14400, 21600, 43200, ...[1, 2, 4, 7, 14, 30, 60, 120].map((days) => days * DAY)].filter(
            (seconds) => this.#data.step < DAY || seconds >= DAY,
          ),
          values: (_, times) => times.map(label),
        },
        {
          ...shared,
          size: (_, labels) => 12 + 7 * Math.max(3, ...(labels ?? []).map((text) => text.length)),
          space: 24,
          grid: {stroke: this.#colour("hairline-color"), width: 1},
          ...(this.counts && {incrs: WHOLE_STEPS}),
          values: (_, values) => values.map((value) => this.axis(value)),
        },
      ],
      series: [{}, ...(this.bars ? this.series.toReversed() : this.series).map(look)],
      hooks: {setCursor: [(plot) => this.#describe(plot.cursor.idx ?? null, plot.cursor.left)]},
    };
  }

  /** A point between two gaps has no line, so it gets a dot. */
  #lonePoints(colour) {
    const lone = (values) => values.flatMap((value, at) => (value !== null && values[at - 1] == null && values[at + 1] == null ? [at] : []));
    return {show: false, size: 4, fill: this.#colour(colour), filter: (plot, index) => lone(plot.data[index])};
  }

  #describe(index, left) {
    this.#shown = index;
    if (index === null) return this.tip.replaceChildren();
    const {start, step, points} = this.#data;
    const from = start + index * step;
    const when = step < DAY ? `${minute(from).slice(11)} to ${minute(from + step).slice(11)} UTC` : minute(from).slice(0, 10);
    const rows = this.series.map(({label, colour}, each) => {
      const value = points[each][index];
      return element("div", "", swatch(colour), element("span", "name line", `${label} `), element("strong", "", value === null ? "none" : this.format(value)));
    });
    this.tip.replaceChildren(element("div", "quiet", when), ...rows);
    const isOnLeft = left < this.#plot.over.clientWidth / 2;
    Object.assign(this.tip.style, {left: isOnLeft ? "auto" : "0", right: isOnLeft ? "0" : "auto"});
  }

  #press(event) {
    if (!this.#plot) return;
    if (event.key === "Enter") return this.#open();
    const [times] = this.#plot.data;
    const [last, at] = [times.length - 1, this.#shown ?? times.length];
    const wanted = {ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: last}[event.key];
    if (wanted === undefined) return;
    event.preventDefault();
    this.#plot.setCursor({left: this.#plot.valToPos(times[Math.max(0, Math.min(last, wanted))], "x"), top: 1});
  }

  #open() {
    if (this.#shown === null) return;
    const from = this.#data.start + this.#shown * this.#data.step;
    location.assign(this.open(from, from + this.#data.step));
  }
}
