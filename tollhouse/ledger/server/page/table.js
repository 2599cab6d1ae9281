// A table whose rows can stand alone in a narrow window.

import { el } from "./shared/dom.js";

/** A column is [title, class, cell]. The class is "wide", "short" or "number". */
export function table(name, columns, items) {
  const titles = columns.map(([title, kind]) => el(`th.${kind}`, { scope: "col" }, title));
  return el(
    "table",
    { "aria-label": name },
    el("thead", {}, el("tr", {}, titles)),
    el("tbody", {}, rows(columns, items)),
  );
}

export const rows = (columns, items) =>
  items.map((item) =>
    el(
      "tr",
      {},
      columns.map((column) => cell(column, item)),
    ),
  );

const cell = ([title, kind, content], item) =>
  el(`td.${kind}`, { "data-label": title }, content(item));
