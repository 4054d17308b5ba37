// The live list of requests. A selected row stays, and stays up to date, even when it no longer belongs on the page.

import {duration} from "./formats.js";
import {arrange, morph, parse} from "./morph.js";

const HOLD_MS = 1500; // Rows keep their places for this long after the pointer has moved, so that none moves from under it.

export class List {
  #body = document.querySelector("#requests");
  #toggle = document.querySelector("#action-toggle");
  #rows = new Map([...this.#body.children].map((row) => [row.dataset.key, row]));
  #order = [...this.#rows.keys()];
  #heldUntil = 0;
  #clockOffset = null;
  #anchor = null;

  /** `onSelect` gets the numbers of the selected rows whenever they change. */
  constructor(onSelect) {
    this.onSelect = onSelect;
    for (const type of ["pointermove", "pointerdown"]) {
      this.#body.addEventListener(type, () => (this.#heldUntil = performance.now() + HOLD_MS));
    }
    this.#body.addEventListener("click", (event) => event.target.matches("input") && this.#tick(event));
    this.#toggle.onchange = () => this.#setAll(this.#toggle.checked);
    document.querySelector("#deselect").onclick = () => {
      this.#setAll(false);
      this.#toggle.focus();
    };
    setInterval(() => this.#draw(), 500);
  }

  update({order, rows, now}) {
    this.#clockOffset = now - Date.now() / 1000;
    this.#order = order.map(String);
    for (const [key, html] of Object.entries(rows)) {
      const fresh = parse(html).firstElementChild;
      if (this.#rows.has(key)) morph(this.#rows.get(key), fresh);
      else this.#rows.set(key, fresh);
    }
    this.#draw();
  }

  get #boxes() {
    return [...this.#body.querySelectorAll("input")];
  }

  #draw() {
    if (performance.now() > this.#heldUntil && !document.querySelector("dialog[open]")) {
      const wanted = this.#order.map((key) => this.#rows.get(key));
      let place = wanted.length; // A row that is kept stays above the row that was below it.
      for (const row of [...this.#body.children].reverse()) {
        if (wanted.includes(row)) place = wanted.indexOf(row);
        else if (row.querySelector(":checked")) wanted.splice(place, 0, row);
      }
      arrange(this.#body, wanted);
      this.#rows = new Map(wanted.map((row) => [row.dataset.key, row]));
    }
    for (const age of this.#clockOffset === null ? [] : this.#body.querySelectorAll("[data-since]")) {
      age.textContent = duration(Math.max(0, Date.now() / 1000 + this.#clockOffset - age.dataset.since));
    }
    this.#showSelection();
  }

  /** With Shift, a click sets every row since the last one that was clicked. */
  #tick({target, shiftKey}) {
    const boxes = this.#boxes;
    const ends = [boxes.indexOf(target), boxes.indexOf(this.#anchor)];
    if (shiftKey && ends[1] >= 0) {
      for (const box of boxes.slice(Math.min(...ends), Math.max(...ends) + 1)) box.checked = target.checked;
    }
    this.#anchor = target;
    this.#changed();
  }

  #setAll(checked) {
    for (const box of this.#boxes) box.checked = checked;
    this.#changed();
  }

  #changed() {
    this.onSelect(this.#boxes.filter((box) => box.checked).map((box) => Number(box.value)));
    this.#showSelection();
  }

  #showSelection() {
    const bar = document.querySelector("#selection");
    const [count, live] = [":checked", ".live :checked"].map((which) => this.#body.querySelectorAll(which).length);
    const text = `${count} selected${live < count ? `, ${live} still live` : ""}`;
    bar.hidden = !count;
    if (bar.firstElementChild.textContent !== text) bar.firstElementChild.textContent = text;
    this.#toggle.checked = count > 0 && count === this.#boxes.length;
    this.#toggle.indeterminate = count > 0 && !this.#toggle.checked;
  }
}
