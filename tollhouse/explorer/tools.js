// The list of tools, and the card of the one that is chosen.

import { chosen } from "./drafts.js";
import { byId, el, fill } from "./shared/dom.js";
import { ToolCard } from "./tool.js";
import { priceNodes } from "./words.js";

const FILTER_ABOVE = 8;

const priceTag = ({ price }) =>
  price ? el("span.price", {}, priceNodes(price)) : el("span.price.free", {}, "Free");

/** `onChoose` gets each tool that is chosen, and its card. */
export function listTools(app, onChoose, onCall) {
  const buttons = app.tools.map((tool, index) => {
    let card;
    const choose = () => {
      chosen.name = tool.name;
      for (const each of buttons) each.setAttribute("aria-current", each === buttons[index]);
      card ??= new ToolCard(app, tool, onCall);
      fill(byId("tool"), card.node);
      fill(byId("unsent"));
      onChoose(tool, card);
    };
    return el("button", { onclick: choose }, el("bdi", {}, tool.name), priceTag(tool));
  });
  fill(byId("tool"));
  fill(byId("tools"), buttons.map((button) => el("li", {}, button)));
  Object.assign(byId("filter"), { hidden: buttons.length <= FILTER_ABOVE, value: "" });
  byId("empty").hidden = buttons.length > 0;
  buttons[Math.max(0, app.tools.findIndex((tool) => tool.name === chosen.name))]?.click();
}

byId("filter").addEventListener("input", ({ target }) => {
  const wanted = target.value.toLowerCase();
  for (const item of byId("tools").children) {
    item.hidden = !item.querySelector("bdi").textContent.toLowerCase().includes(wanted);
  }
});

byId("tools").addEventListener("keydown", (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!step) return;
  event.preventDefault();
  const buttons = [...byId("tools").querySelectorAll("li:not([hidden]) button")];
  const next = buttons[buttons.indexOf(event.target) + step];
  next?.focus();
  next?.click();
});
