// A part of the page that loads by itself, and can fail by itself.

import { el, fill, linkButton } from "./shared/dom.js";

export function section(title, ...children) {
  return el("section", { "aria-label": title }, el("h2", {}, title), ...children);
}

export const empty = (text) => el("p.empty", {}, text);

/** A place for what `make` gives. Of loads that overlap, only the latest is shown. */
export function loader(make) {
  const node = el("div", {}, empty("Loading…"));
  let latest = 0;
  async function load() {
    const mine = ++latest;
    node.ariaBusy = true;
    const content = await make().catch((error) =>
      el("p.error", { role: "alert" }, `${error.message}. `, linkButton("Try again", load)),
    );
    if (mine !== latest) return;
    fill(node, content);
    node.ariaBusy = false;
  }
  return { node, load };
}

/** A handler that runs once at a time, and says in `problem` why it failed. */
export function attempt(problem, work) {
  let busy = false;
  return async (event) => {
    event.preventDefault();
    if (busy) return;
    busy = true;
    fill(problem);
    await work().catch((error) => fill(problem, `${error.message}.`));
    busy = false;
  };
}

export const problemLine = () => el("p.error", { role: "alert" });

/** A drop-down of [value, text] pairs. */
export function choice(label, options, value, onchange) {
  const items = options.map(([each, text]) =>
    el("option", { value: each, selected: each === value }, text),
  );
  return el("select", { "aria-label": label, onchange }, items);
}
