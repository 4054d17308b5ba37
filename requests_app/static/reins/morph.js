// Brings part of a page up to date in place, so that typing, the focus, selected text and ticks stay as they are.

const HOLD_MS = 1500; // Rows keep their places for this long after the pointer has moved, so that none moves from under it.
const FIELDS = "input, select, textarea";
const waiting = new Map(); // the rows that each table's body will get when the hold ends
let heldUntil = 0;

for (const type of ["pointermove", "pointerdown"]) {
  document.addEventListener(type, ({target}) => target.closest?.("tbody") && (heldUntil = performance.now() + HOLD_MS));
}
setInterval(() => [...waiting].forEach(([body, rows]) => arrangeRows(body, rows)), 250);

/** Parses HTML that the server has made. Its templates have escaped whatever users wrote. */
export function parse(html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  return template.content;
}

/** Fields belong to the person, and so do the rows of a form that have one. What is `data-own` belongs to a script. */
export function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) return retype(old, fresh.data);
  if (old.matches(`input, textarea, [data-own], .form-row:has(${FIELDS})`)) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open" || old.getAttribute(name) === fresh.getAttribute(name)) continue;
    if (fresh.hasAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
    else old.removeAttribute(name);
  }
  morphChildren(old, fresh);
}

/** A selection survives in the part of the text that stays. */
function retype(node, text) {
  const old = node.data;
  if (old === text) return;
  let same = 0;
  while (same < old.length && old[same] === text[same]) same++;
  node.replaceData(same, old.length - same, text.slice(same));
}

/**
 * Children are paired by their `data-key`, and those that have none are paired in order. A link is paired only with one
 * to the same address, so that what has the focus never turns into another action.
 */
export function morphChildren(old, fresh) {
  const kind = (node) => `${node.nodeName} ${node.dataset?.key ?? node.getAttribute?.(node.matches("input") ? "name" : "href") ?? ""}`;
  const unused = Map.groupBy(old.childNodes, kind);
  const wanted = [...fresh.childNodes].map((node) => {
    const pair = unused.get(kind(node))?.shift();
    if (pair) morph(pair, node);
    return pair ?? node;
  });
  if (old.nodeName === "TBODY") arrangeRows(old, wanted);
  else arrange(old, wanted);
}

/** A ticked row that is no longer wanted stays, above the row that was below it, until its tick is removed. */
export function arrangeRows(body, rows) {
  waiting.set(body, rows);
  if (performance.now() < heldUntil || document.querySelector("dialog[open]")) return;
  const wanted = [...rows];
  let place = wanted.length;
  for (const row of [...body.children].reverse()) {
    const isWanted = wanted.includes(row);
    if (isWanted) place = wanted.indexOf(row);
    else if (row.querySelector(":checked")) wanted.splice(place, 0, row);
    row.classList.toggle("departed", !isWanted);
  }
  if (wanted.length === rows.length) waiting.delete(body);
  arrange(body, wanted);
}

/** Makes these the element's children, and moves as few as it can. */
function arrange(parent, wanted) {
  const [kept, focused] = [new Set(wanted), document.activeElement];
  for (const node of [...parent.childNodes]) if (!kept.has(node)) node.remove();
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
  if (focused !== document.activeElement && parent.contains(focused)) focused.focus({preventScroll: true});
}
