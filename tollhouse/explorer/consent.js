// The question before a payment. Pay works only once the dialog has been in view, and left alone,
// for a moment. So no press that was meant for the page below can land on it, however many follow.

import { byId, el, facts, fill } from "./shared/dom.js";
import { priceNodes, priceText, rates } from "./words.js";

const READING_MS = 1000; // twice the usual limit of a double click
const [dialog, pay] = [byId("consent"), byId("pay")];
let timer;
let answer; // resolves the question that is open

const isArmed = () => pay.ariaDisabled === "false";

function disarm() {
  clearTimeout(timer);
  pay.ariaDisabled = "true";
}

function waitAgain() {
  disarm();
  if (dialog.open && !document.hidden) {
    timer = setTimeout(() => (pay.ariaDisabled = "false"), READING_MS);
  }
}

/** Does `action` for each press or release that could work a button, while Pay is waiting. */
function whileWaiting(names, action) {
  const works = (event) => !event.key || event.key === "Enter" || event.key === " ";
  for (const name of names) {
    addEventListener(name, (event) => works(event) && !isArmed() && action(), true);
  }
}

whileWaiting(["pointerdown", "keydown"], disarm);
whileWaiting(["pointerup", "pointercancel", "keyup"], waitAgain);
// Whoever goes on typing has not seen the dialog, and their next space would press Pay.
addEventListener("keydown", ({ key }) => /^\S$/u.test(key) && waitAgain(), true);
// The click that brings a window to the front is not meant for Pay either.
addEventListener("blur", disarm);
addEventListener("focus", waitAgain);
document.addEventListener("visibilitychange", waitAgain);
dialog.addEventListener("keydown", (event) => {
  if (event.repeat && (event.key === "Enter" || event.key === " ")) event.preventDefault();
});

function end(agreed) {
  disarm();
  dialog.close();
  answer(agreed);
}

pay.addEventListener("click", () => isArmed() && end(true));
byId("decline").addEventListener("click", () => end(false));
// It comes late, perhaps after the next question has been put.
dialog.addEventListener("close", () => dialog.open || answer(false));

/** `warning` is about the request. */
export async function askConsent(app, tool, warning) {
  if (dialog.open) return false;
  answer?.(false);
  const image = el("code", {}, app.attestation.image_digest);
  const terms = [...rates(tool.price), ["Tool", tool.name], ["App", app.name], ["Image", image]];
  fill(byId("consent-price"), priceNodes(tool.price));
  fill(byId("consent-terms"), facts(terms));
  fill(byId("consent-warning"), warning);
  byId("consent-metered").hidden = !tool.price.max;
  byId("consent-simulated").hidden = !app.attestation.simulated;
  fill(pay, `Pay ${priceText(tool.price)}`);
  dialog.showModal();
  dialog.scrollTop = 0;
  waitAgain();
  return new Promise((resolve) => (answer = resolve));
}
