// Brings part of a page up to date in place, so that the focus, ticked boxes and opened sections stay as they are.

/** Parses HTML that the server has made. Its templates have escaped whatever users wrote. */
export function parse(html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  return template.content;
}

export function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open" || name === "data-streamed" || old.getAttribute(name) === fresh.getAttribute(name)) continue;
    if (fresh.hasAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
    else old.removeAttribute(name);
  }
  if (!old.hasAttribute("data-streamed")) morphChildren(old, fresh);
}

/** Children are paired by their `data-key`, and those that have none are paired in order. */
export function morphChildren(old, fresh) {
  const unused = new Map();
  const kind = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;
  for (const node of old.childNodes) unused.set(kind(node), [...(unused.get(kind(node)) ?? []), node]);
  const wanted = [...fresh.childNodes].map((node) => {
    const pair = unused.get(kind(node))?.shift();
    if (pair) morph(pair, node);
    return pair ?? node;
  });
  arrange(old, wanted);
}

/** Makes these the element's children, and moves as few as it can. */
export function arrange(parent, wanted) {
  const [kept, focused] = [new Set(wanted), document.activeElement];
  for (const node of [...parent.childNodes]) if (!kept.has(node)) node.remove();
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
  if (focused !== document.activeElement && parent.contains(focused)) focused.focus({preventScroll: true});
}
