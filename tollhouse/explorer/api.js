// Talks to the local process, which holds the token and does the verifying.

if (location.hash) {
  sessionStorage.setItem("secret", location.hash.slice(1));
  history.replaceState(null, "", "/");
}
addEventListener("hashchange", () => location.reload());

async function send(path, options = {}) {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem("secret")}` };
  const response = await fetch(path, { ...options, headers }).catch((error) => {
    throw options.signal?.aborted ? error : new Error("The Explorer's process is not answering.");
  });
  if (!response.ok) throw Object.assign(new Error(await response.text()), { refused: true });
  return response;
}

export const readState = async () => (await send("/api/state")).json();

/** The events of one call, as they happen. */
export async function* placeOrder(order, signal) {
  const response = await send("/api/call", { method: "POST", body: JSON.stringify(order), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partial = "";
  for (let next = await reader.read(); !next.done; next = await reader.read()) {
    const lines = next.value.split("\n");
    lines[0] = partial + lines[0];
    partial = lines.pop();
    for (const line of lines) yield JSON.parse(line);
  }
}
