// Every string becomes a text node, so nothing that others wrote is ever markup.

export const byId = (id) => document.getElementById(id);

/** `spec` is a tag with classes, as in "p.hint". Children that are null or false are left out. */
export function el(spec, attributes = {}, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  return fill(node, ...children);
}

export function fill(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}

/** A button that looks like a link. */
export const linkButton = (label, onclick) => el("button.link", { type: "button", onclick }, label);

/** Names and values. A name with no value is left out. */
export function facts(pairs) {
  const rows = pairs
    .filter(([, value]) => value)
    .map(([name, value]) => [el("dt", {}, name), el("dd", {}, value)]);
  return el("dl.facts", {}, rows.flat());
}

/** As a download only: with its own type, someone's HTML could open as a page of this origin. */
export function save(parts, name) {
  const href = URL.createObjectURL(new Blob(parts, { type: "application/octet-stream" }));
  el("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
