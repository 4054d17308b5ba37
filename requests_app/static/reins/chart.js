// A small line chart. Its caption gives the highest point, or the point that the pointer or the arrow keys choose.

const HEIGHT = 100;

export class Chart {
  #series = {points: [], start: 0, step: 60};
  #chosen = null;

  constructor(element, format) {
    element.innerHTML = `<svg preserveAspectRatio="none" role="img" tabindex="0">
      <path class="area"/><path class="line"/><path class="cursor"/></svg><span class="label"></span>`;
    Object.assign(this, {element, format, svg: element.querySelector("svg")});
    this.svg.onpointermove = ({offsetX}) => this.#choose(Math.round((offsetX / this.svg.clientWidth) * this.#last));
    this.svg.onpointerleave = this.svg.onblur = () => this.#choose(null);
    this.svg.onkeydown = ({key}) => {
      const move = {ArrowLeft: -1, ArrowRight: 1}[key];
      if (move) this.#choose((this.#chosen ?? this.#last + 1) + move);
    };
  }

  get #last() {
    return this.#series.points.length - 1;
  }

  draw(series) {
    this.#series = series;
    const top = Math.max(...series.points) || 1;
    const segments = [[]]; // a missing point breaks the line
    series.points.forEach((value, x) => {
      if (value === null) segments.push([]);
      else segments.at(-1).push([x, HEIGHT - (value / top) * (HEIGHT - 4) - 2]);
    });
    const drawn = segments.filter((points) => points.length);
    const line = (points) => `M${points.join("L")}h0`;
    this.svg.setAttribute("viewBox", `-0.5 0 ${this.#last + 1} ${HEIGHT}`);
    this.#path("line", drawn.map(line).join(""));
    this.#path("area", drawn.map((points) => `${line(points)}V${HEIGHT}H${points[0][0]}Z`).join(""));
    this.#choose(this.#chosen);
  }

  #choose(x) {
    const {points, start, step} = this.#series;
    this.#chosen = x === null ? null : Math.max(0, Math.min(x, this.#last));
    const measured = points.filter((value) => value !== null);
    let caption = measured.length ? `Highest ${step === 60 ? "minute" : `${step / 60} minutes`}: ${this.format(Math.max(...measured))}` : "Nothing measured";
    if (this.#chosen !== null) {
      const time = new Date(1000 * (start + step * this.#chosen)).toISOString().slice(11, 16);
      caption = `${time} UTC: ${this.format(points[this.#chosen] ?? null)}`;
    }
    this.#path("cursor", this.#chosen === null ? "" : `M${this.#chosen},0V${HEIGHT}`);
    this.element.querySelector(".label").textContent = caption;
    this.svg.setAttribute("aria-label", caption);
  }

  #path(name, outline) {
    this.svg.querySelector(`.${name}`).setAttribute("d", outline);
  }
}
