// Shows the welcome or the account, whichever the session calls for.

import { balanceSection } from "./balance.js";
import { earningsSection, invoicesSection } from "./earnings.js";
import { keysSection } from "./keys.js";
import { endIfExpired, sessionEvents, signOut } from "./session.js";
import { startSession, token, wasSignedOut } from "./session.js";
import { byId, el, fill } from "./shared/dom.js";
import { beginSignIn, finishSignIn, issuerSettings } from "./sign-in.js";
import { spendingSection } from "./spending.js";
import { statementSection } from "./statement.js";

function showWelcome(notice) {
  // Removed, not hidden: the next person at this screen must find nothing of the last.
  fill(byId("account"));
  fill(byId("who"));
  byId("session").hidden = true;
  byId("welcome").hidden = false;
  fill(byId("notice"), notice);
  byId("sign-in").focus();
}

function showAccount() {
  const [who, forOwners] = [el("span"), el("div")];
  const balance = balanceSection(({ account, owner }) => {
    fill(who, account);
    if (owner) fill(forOwners, earningsSection(), invoicesSection());
  });
  fill(byId("who"), who);
  fill(byId("account"), balance, forOwners, spendingSection(), keysSection(), statementSection());
  byId("welcome").hidden = true;
  byId("session").hidden = false;
}

async function offerToLeaveIssuer() {
  const { end_session_endpoint, client_id } = await issuerSettings();
  if (!end_session_endpoint) return;
  const url = new URL(end_session_endpoint);
  url.searchParams.set("client_id", client_id);
  Object.assign(byId("leave-issuer"), { href: url, hidden: false });
}

const failure = (error) => `Signing in failed: ${error.message}.`;

byId("sign-in").onclick = () =>
  beginSignIn({ afresh: wasSignedOut() }).catch((error) => showWelcome(failure(error)));
byId("refresh").onclick = showAccount;
byId("sign-out").onclick = () => {
  signOut();
  offerToLeaveIssuer().catch(() => {});
};
sessionEvents.addEventListener("ended", ({ detail }) => showWelcome(detail));

let notice;
try {
  const granted = await finishSignIn();
  if (granted) startSession(granted);
} catch (error) {
  notice = failure(error);
}
if (!token()) showWelcome(notice);
else if (!endIfExpired()) showAccount();
