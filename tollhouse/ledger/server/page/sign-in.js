// The authorization code flow with PKCE (RFC 7636), as a public client.

const ATTEMPT = "tollhouse.attempt";
const NAMES_ITSELF = "authorization_response_iss_parameter_supported";
const here = location.origin + location.pathname;

const base64url = (bytes) =>
  btoa(String.fromCharCode(...new Uint8Array(bytes)))
    .replaceAll("+", "-")
    .replaceAll("/", "_")
    .replaceAll("=", "");

const random = () => base64url(crypto.getRandomValues(new Uint8Array(32)));

export async function issuerSettings() {
  const response = await fetch("sign-in.json");
  const settings = await response.json();
  if (!response.ok) throw new Error(settings.error);
  return settings;
}

/** Leaves for the issuer. With `afresh`, it asks who is there even if it remembers someone. */
export async function beginSignIn({ afresh }) {
  if (!isSecureContext) throw new Error("this page must be opened over https");
  const settings = await issuerSettings();
  const attempt = { settings, state: random(), verifier: random() };
  const digest = await crypto.subtle.digest("SHA-256", new TextEncoder().encode(attempt.verifier));
  const query = {
    ...settings.parameters,
    ...(afresh && { prompt: "login" }),
    response_type: "code",
    client_id: settings.client_id,
    redirect_uri: here,
    state: attempt.state,
    code_challenge: base64url(digest),
    code_challenge_method: "S256",
  };
  const url = new URL(settings.authorization_endpoint);
  for (const [name, value] of Object.entries(query)) url.searchParams.set(name, value);
  sessionStorage.setItem(ATTEMPT, JSON.stringify(attempt));
  location.assign(url);
}

/** The issuer's answer, with its token, if it has just sent the browser back. Otherwise null. */
export async function finishSignIn() {
  const answer = new URLSearchParams(location.search);
  if (!answer.has("code") && !answer.has("error")) return null;
  history.replaceState(null, "", here);
  const attempt = JSON.parse(sessionStorage.getItem(ATTEMPT));
  sessionStorage.removeItem(ATTEMPT);
  // Anyone can write such a link, so nothing in it is used or shown before these two checks.
  if (!attempt || answer.get("state") !== attempt.state) {
    throw new Error("it was not started in this tab");
  }
  const { settings, verifier } = attempt;
  if (answer.has("iss") ? answer.get("iss") !== settings.issuer : settings[NAMES_ITSELF]) {
    throw new Error("the answer is not from this ledger's issuer"); // RFC 9207
  }
  if (answer.has("error")) throw new Error(answer.get("error_description") ?? answer.get("error"));
  return redeem(settings, answer.get("code"), verifier);
}

async function redeem({ token_endpoint, client_id, parameters }, code, code_verifier) {
  const form = { grant_type: "authorization_code", client_id, code, code_verifier };
  const body = new URLSearchParams({ ...form, redirect_uri: here });
  if (parameters.resource) body.set("resource", parameters.resource); // RFC 8707 wants it twice
  const response = await fetch(token_endpoint, { method: "POST", body }).catch(() => {
    throw new Error(`the issuer is out of reach, or does not allow the origin ${location.origin}`);
  });
  const granted = await response.json().catch(() => ({}));
  if (typeof granted.access_token === "string") return granted;
  throw new Error(granted.error_description ?? granted.error ?? "the issuer gave no token");
}
