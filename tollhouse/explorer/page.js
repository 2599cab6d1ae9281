// Shows what the process says of the app, the totals and the calls.

import { follow, post } from "./api.js";
import { attestationPanel, verdict } from "./attestation.js";
import { keepInView, keepOnly, showCall } from "./calls.js";
import { byId, el, fill } from "./shared/dom.js";
import { credits, pounds } from "./shared/money.js";
import { listTools } from "./tools.js";
import { most } from "./words.js";

let app = {};
let totals = {};
let lost = ""; // why the process cannot be heard
let listedEdition;
let current; // the chosen tool, and its card

function obstacle({ price, access }) {
  if (lost || app.error) return "Calls must wait until the app can be reached.";
  if ((price || access) && !app.has_token) {
    return "This tool needs a token. Start again after tollhouse login, or with --token-file.";
  }
  if (price && most(price) > (totals.remaining ?? Infinity)) {
    const [cost, left] = [most(price), totals.remaining].map(credits);
    return `A call ${price.max ? "may cost" : "costs"} ${cost}, and the budget has ${left} left.`;
  }
  return "";
}

function showObstacles() {
  const problem = lost || (app.error && `${app.error}. The Explorer keeps trying.`);
  if (byId("problem").textContent !== (problem ?? "")) fill(byId("problem"), problem);
  const isCutOff = lost || app.unreachable;
  const [tone, words] = isCutOff ? ["bad", "No connection"] : verdict(app.attestation);
  byId("verdict").className = `pill ${tone}`;
  fill(byId("verdict"), words);
  current?.card.setObstacle(obstacle(current.tool));
}

function showApp(news) {
  [app, lost] = [news, ""];
  fill(byId("app"), app.name);
  byId("simulated").hidden = !app.attestation?.simulated;
  fill(byId("attestation"), attestationPanel(app.attestation));
  // While the evidence fails the forms are only hidden, so that what was typed is kept.
  byId("tools").hidden = byId("tool").hidden = !app.attestation?.verified;
  if (app.edition !== listedEdition) {
    listedEdition = app.edition;
    listTools(app, (tool, card) => ((current = { tool, card }), showObstacles()), keepInView);
  }
  showObstacles();
}

function showTotals(news) {
  totals = news;
  const pill = (tone, state) =>
    totals[state] > 0 && el(`span.pill.${tone}`, {}, `${credits(totals[state])} ${state}`);
  fill(
    byId("totals"),
    pill("warn", "unconfirmed"),
    pill("open", "held"),
    totals.remaining !== null && el("span.hint", {}, `${credits(totals.remaining)} left ·`),
    el("span.hint", {}, "Spent"),
    el("strong", {}, credits(totals.spent)),
    el("span.hint", {}, pounds(totals.spent)),
  );
  showObstacles();
}

function showLost(why) {
  lost = why;
  showObstacles();
}

const SHOW = { app: showApp, totals: showTotals, call: showCall, kept: ({ ids }) => keepOnly(ids) };

byId("refresh").addEventListener("click", () => {
  post("refresh").catch((error) => fill(byId("problem"), error.message));
});
follow((news) => SHOW[news.kind](news), showLost);
