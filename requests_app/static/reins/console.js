// What every page does: live parts, ticks, confirmations in a dialog, copying, and forms that are sent only once.

import {feed} from "./feed.js";
import {watchTicks} from "./ticks.js";

const $ = (selector, within = document) => within.querySelector(selector);
const hidden = (name, value) => Object.assign(document.createElement("input"), {type: "hidden", name, value});
let isAsking = false;

/** Shows the question of a confirmation page in a dialog. If there is none to show, `otherwise` goes to the page. */
async function ask(address, options, otherwise) {
  if (isAsking) return;
  isAsking = true;
  const reply = await fetch(address, options).then((response) => response.text(), () => null);
  isAsking = false;
  if (reply === null) return feed.lose();
  const page = new DOMParser().parseFromString(reply, "text/html");
  const question = $(".question", page);
  if (!question) return otherwise();
  const dialog = document.createElement("dialog");
  dialog.append(Object.assign(document.createElement("h2"), {id: "dialog-title", textContent: $("h1", page).textContent}), question);
  dialog.setAttribute("aria-labelledby", "dialog-title");
  $("form", dialog)?.append(hidden("next", location.pathname + location.search));
  dialog.onclose = () => dialog.remove();
  document.body.append(dialog);
  dialog.showModal();
  // On a touch screen, focusing the note would cover the dialog with a keyboard.
  if (matchMedia("(hover: hover)").matches) $("[name=note]", dialog)?.focus();
}

async function copy(button) {
  const words = (button.dataset.words ??= button.textContent);
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(button.dataset.copy);
  } else {
    // A page that came over plain HTTP has no clipboard API.
    const holder = Object.assign(document.createElement("textarea"), {value: button.dataset.copy});
    button.after(holder);
    holder.select();
    document.execCommand("copy");
    holder.remove();
    button.focus();
  }
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = words), 2000);
}

document.addEventListener("click", (event) => {
  const target = event.target.closest("a, button");
  for (const menu of document.querySelectorAll("details.menu[open]")) menu.open = menu.contains(event.target) && !target;
  if (!target || event.ctrlKey || event.metaKey || event.shiftKey) return;
  if (target.matches("a[data-dialog]")) {
    event.preventDefault();
    ask(target.href, {}, () => location.assign(target.href));
  } else if (target.matches("dialog [data-cancel]")) {
    event.preventDefault();
    target.closest("dialog").close();
  } else if (target.matches("[data-copy]")) {
    copy(target).catch(() => (target.textContent = "Could not copy"));
  } else if (target.matches("[data-calendar]")) {
    const calendar = target.nextElementSibling;
    calendar.onchange = () => (target.previousElementSibling.value = calendar.value);
    calendar.showPicker();
  } else if (target.matches("[aria-controls=more-filters]")) {
    target.ariaExpanded = String(target.ariaExpanded !== "true");
    $("#more-filters").hidden = target.ariaExpanded !== "true";
  }
});

document.addEventListener("keydown", ({key}) => {
  const menu = key === "Escape" && $("details.menu[open]");
  if (!menu) return;
  menu.open = false;
  $("summary", menu).focus();
});

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (event.defaultPrevented || form.method !== "post") return;
  if (form.matches("[data-dialog]") || event.submitter?.matches("[data-dialog]")) {
    event.preventDefault();
    const address = form.getAttribute("action") ?? location.href; // `form.action` would be the field of that name.
    const body = new URLSearchParams(new FormData(form, event.submitter));
    ask(address, {method: "POST", body}, () => {
      if (event.submitter?.name) form.append(hidden(event.submitter.name, event.submitter.value));
      form.submit();
    });
  } else if (performance.now() - (form.sentAt ?? -Infinity) < 10_000) {
    event.preventDefault();
  } else {
    form.sentAt = performance.now();
  }
});

// After Back, a browser gives each box and choice the state of the one that was in its place, which by now may stand for
// something else. Filters must describe the list that is shown, and so they are not restored at all.
for (const field of document.querySelectorAll("[type=checkbox], [type=radio], select, .inline-group input, form:not([method=post], #playground) input")) {
  field.autocomplete = "off";
}
addEventListener("pageshow", ({persisted}) => {
  for (const form of persisted ? document.forms : []) {
    delete form.sentAt;
    if (form.matches("[data-filters], [role=search]")) form.reset();
  }
  if (persisted) $("dialog")?.close();
});

// A click on a box or a choice applies it. With the keyboard, one goes on to the form's button.
for (const form of document.querySelectorAll("[data-filters]")) {
  let byPointer = false;
  for (const type of ["pointerdown", "keydown"]) form.addEventListener(type, () => (byPointer = type === "pointerdown"));
  form.addEventListener("change", ({target}) => byPointer && target.matches("select, [type=checkbox]") && form.requestSubmit());
}

// A page that answered a POST takes another address, so that a reload sends nothing again.
if ($("[data-address]")) history.replaceState(null, "", $("[data-address]").dataset.address);

watchTicks();
feed.start();
