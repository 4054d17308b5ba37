// The ticks of every list that has actions. A tick belongs to its row's record, and never to a place in the list.

import {feed} from "./feed.js";

const BOX = "input[type=checkbox][name=_selected_action]";
const $ = (selector) => document.querySelector(selector);
const boxes = () => [...document.querySelectorAll(BOX)];
const ticked = () => boxes().filter((box) => box.checked);
let anchor = null;

function set(some, checked) {
  for (const box of some) box.checked = checked;
  const values = ticked().map((box) => box.value);
  history.replaceState({ticks: values}, "");
  if ($("[data-feed]")) feed.keep(values.map(Number));
  if ($("#across")) $("#across input").checked = false;
  show();
}

function show() {
  const [count, toggle] = [ticked().length, $("#action-toggle")];
  const live = $("[data-feed]") ? document.querySelectorAll(`.live ${BOX}:checked`).length : count;
  const text = `${count} selected${live < count ? `, ${live} still live` : ""}`;
  if ($("#selection strong").textContent !== text) $("#selection strong").textContent = text;
  $("#selection").hidden = !count;
  toggle.checked = count > 0 && count === boxes().length;
  toggle.indeterminate = count > 0 && !toggle.checked;
  if ($("#across")) $("#across").hidden = !toggle.checked && !$("#across input").checked;
}

export function watchTicks() {
  if (!$("#selection")) return;
  document.addEventListener("click", ({target, shiftKey}) => {
    if (target.matches("#action-toggle")) {
      set(boxes(), target.checked);
    } else if (target.matches("#deselect")) {
      set(boxes(), false);
      $("#action-toggle").focus();
    } else if (target.matches(BOX)) {
      // With Shift, a click sets every row since the last one that was clicked.
      const ends = [target, anchor].map((box) => boxes().indexOf(box));
      set(shiftKey && ends[1] >= 0 ? boxes().slice(Math.min(...ends), Math.max(...ends) + 1) : [], target.checked);
      anchor = target;
    }
  });
  feed.addEventListener("frame", () => queueMicrotask(show));
  set(boxes().filter((box) => history.state?.ticks?.includes(box.value)), true); // as they were before Back or a reload
}
