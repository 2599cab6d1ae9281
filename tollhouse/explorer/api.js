// Talks to the local process, which holds the token, does the verifying and owns the calls.

const RECONNECT_MS = 1000;

if (location.hash) {
  sessionStorage.setItem("secret", location.hash.slice(1));
  history.replaceState(null, "", "/");
}
addEventListener("hashchange", () => location.reload());
const secret = sessionStorage.getItem("secret");

async function send(path, options = {}) {
  const headers = { Authorization: `Bearer ${secret}` };
  const response = await fetch(`/api/${path}`, { ...options, headers }).catch(() => {
    throw new Error("The Explorer's process is not answering.");
  });
  if (!response.ok) throw new Error(await response.text());
  return response;
}

export const post = async (path, document) =>
  (await send(path, { method: "POST", body: JSON.stringify(document) })).json();

export const download = async (path) => (await send(path)).blob();

/**
 * Passes on all that the process knows, then each change. It uses a WebSocket because a browser
 * allows only six ordinary connections to an origin, for all its tabs together.
 */
export async function follow(onNews, onLost) {
  const again = () => setTimeout(() => follow(onNews, onLost), RECONNECT_MS);
  try {
    await post("refresh"); // a WebSocket would not say why it was refused
  } catch (error) {
    onLost(error.message);
    return again();
  }
  const socket = new WebSocket(`ws://${location.host}/api/news`, ["tollhouse", secret]);
  socket.addEventListener("message", ({ data }) => onNews(JSON.parse(data)));
  socket.addEventListener("close", again);
}
