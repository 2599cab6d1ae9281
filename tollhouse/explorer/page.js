// Shows the state, asks for consent and starts calls.

import { readState } from "./api.js";
import { attestationPanel, verdict } from "./attestation.js";
import { Call } from "./call.js";
import { credits, money } from "./amounts.js";
import { byId, el, facts, fill } from "./shared/dom.js";
import { priceTag, toolCard } from "./tool.js";

const FILTER_ABOVE = 8;
const SETTLE_MS = 250; // for the local process to notice that a call was stopped
let state = { tools: [] };
let listedEdition;
let chosenName;

async function refresh() {
  state = await readState().catch((error) => ({ error: error.message, tools: [] }));
  const [tone, words] = verdict(state.attestation);
  byId("verdict").className = `pill ${tone}`;
  fill(byId("verdict"), words);
  fill(byId("app"), state.app);
  byId("simulated").hidden = byId("consent-simulated").hidden = !state.attestation?.simulated;
  fill(byId("problem"), state.error).hidden = !state.error;
  fill(byId("attestation"), attestationPanel(state.attestation));
  if (state.totals) showTotals(state.totals);

  // While nothing is verified the forms are only hidden, so that what was typed is kept.
  byId("tools").hidden = byId("tool").hidden = Boolean(state.error);
  if (!state.error && state.edition !== listedEdition) listTools(state);
}

function showTotals({ spent, reserved, remaining }) {
  fill(
    byId("totals"),
    reserved.credits > 0 && el("span.pill.warn", {}, `${credits(reserved)} unconfirmed`),
    remaining && el("span.hint", {}, `${credits(remaining)} left ·`),
    el("span.hint", {}, "Spent"),
    el("strong", {}, credits(spent)),
    el("span.hint", {}, spent.pounds),
  );
}

function listTools(listed) {
  listedEdition = listed.edition;
  const buttons = listed.tools.map((tool, index) => {
    let card;
    const choose = () => {
      chosenName = tool.name;
      for (const each of buttons) each.setAttribute("aria-current", each === buttons[index]);
      fill(byId("tool"), (card ??= toolCard(tool, (json) => order(listed, index, json))));
    };
    return el("button", { onclick: choose }, el("bdi", {}, tool.name), priceTag(tool));
  });
  fill(byId("tool"));
  fill(byId("tools"), buttons.map((button) => el("li", {}, button)));
  Object.assign(byId("filter"), { hidden: buttons.length <= FILTER_ABOVE, value: "" });
  byId("empty").hidden = buttons.length > 0;
  buttons[Math.max(0, listed.tools.findIndex((tool) => tool.name === chosenName))]?.click();
}

let lastAnswer;

async function askConsent(listed, tool) {
  const dialog = byId("consent");
  // A dialog's "close" event comes late, and must not be taken for the answer to a new question.
  if (!dialog.open) await lastAnswer;
  if (dialog.open) return false;
  fill(byId("consent-price"), credits(tool.price), " ", el("span.hint", {}, tool.price.pounds));
  const image = el("code", {}, listed.attestation.image_digest);
  const terms = [["Tool", tool.name], ["App", listed.app], ["Image", image]];
  if (tool.price.rates) terms.push(["Rates", tool.price.rates]);
  fill(byId("consent-terms"), facts(terms));
  fill(byId("pay"), `Pay ${money(tool.price)}`);
  dialog.returnValue = "";
  dialog.showModal();
  lastAnswer = new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "pay"), { once: true });
  });
  return lastAnswer;
}

async function order(listed, index, json) {
  const tool = listed.tools[index];
  if (tool.price && !(await askConsent(listed, tool))) return;
  const terms = tool.price ? { approved: tool.price.credits, key: crypto.randomUUID() } : {};
  const call = new Call(
    tool.name,
    { edition: listed.edition, tool: index, arguments: json, ...terms },
    (last) => (last.kind === "end" ? showTotals(last.totals) : setTimeout(refresh, SETTLE_MS)),
  );
  byId("calls-heading").hidden = false;
  byId("calls").prepend(call.node);
  call.node.scrollIntoView({ block: "nearest" });
  await call.run();
}

byId("refresh").addEventListener("click", refresh);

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

refresh();
