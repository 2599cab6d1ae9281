// The token. It is kept for this tab alone, so it survives a reload and goes to no other page.

const SESSION = "tollhouse.session";
const SIGNED_OUT = "tollhouse.signed-out";

/** Fires "ended", with the reason as its `detail`. */
export const sessionEvents = new EventTarget();

const stored = () => JSON.parse(sessionStorage.getItem(SESSION));

export const token = () => stored()?.token;

/** Whether the last person here chose to leave. The issuer may still remember them. */
export const wasSignedOut = () => localStorage.getItem(SIGNED_OUT) !== null;

export function startSession({ access_token, expires_in }) {
  const ends = expires_in > 0 ? Date.now() + expires_in * 1000 : null;
  sessionStorage.setItem(SESSION, JSON.stringify({ token: access_token, ends }));
  localStorage.removeItem(SIGNED_OUT);
}

export function endSession(reason) {
  if (!stored()) return;
  sessionStorage.removeItem(SESSION);
  sessionEvents.dispatchEvent(new CustomEvent("ended", { detail: reason }));
}

export function signOut() {
  localStorage.setItem(SIGNED_OUT, Date.now());
  endSession("You have signed out.");
}

export function endIfExpired() {
  const expired = Date.now() >= (stored()?.ends ?? Infinity);
  if (expired) endSession("Your sign-in has expired.");
  return expired;
}

// Not one long timer, which would stand still while the machine sleeps.
setInterval(endIfExpired, 1000);

addEventListener("storage", ({ key, newValue }) => {
  if (key === SIGNED_OUT && newValue) endSession("You have signed out in another tab.");
});
