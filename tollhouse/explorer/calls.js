// The list of calls, the newest first.

import { CallCard } from "./call.js";
import { byId } from "./shared/dom.js";

const cards = new Map();
let watched; // the id of this tab's latest call, until the user turns to something else

function scroll() {
  cards.get(watched)?.node.scrollIntoView({ block: "nearest" });
}

export function keepInView(id) {
  watched = id;
  scroll();
}

export function showCall(news) {
  if (!cards.has(news.id)) {
    cards.set(news.id, new CallCard(news, scroll));
    byId("calls").prepend(cards.get(news.id).node);
  }
  cards.get(news.id).update(news);
  byId("calls-heading").hidden = false;
  if (news.id === watched) scroll();
}

export function keepOnly(ids) {
  for (const [id, card] of cards) {
    if (ids.includes(id)) continue;
    card.remove();
    cards.delete(id);
  }
}

for (const name of ["wheel", "pointerdown", "keydown"]) {
  addEventListener(name, () => (watched = undefined), { capture: true, passive: true });
}
setInterval(() => cards.forEach((card) => card.showWait()), 1000);
