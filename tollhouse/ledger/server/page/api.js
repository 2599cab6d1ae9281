// Asks the ledger about the signed-in account.

import { endSession, token } from "./session.js";

/** A balance can pass 2^53, so every whole number is read from its text, as a BigInt. */
const exactly = (_name, value, context) =>
  Number.isInteger(value) ? BigInt(context?.source ?? value) : value;

const read = async (response) => JSON.parse(await response.text(), exactly);

async function send(path, { method = "GET", query = {}, body } = {}) {
  const url = new URL(`v1/account${path}`, location.href);
  for (const [name, value] of Object.entries(query)) if (value) url.searchParams.set(name, value);
  const sent = token();
  const headers = { Authorization: `Bearer ${sent}` };
  if (body) headers["Content-Type"] = "application/json";
  const response = await fetch(url, { method, headers, body: JSON.stringify(body) }).catch(() => {
    throw new Error("the ledger is out of reach");
  });
  if (token() !== sent) throw new Error("you have signed out");
  if (response.ok) return response;
  const { error = `the ledger answered ${response.status}` } = await read(response).catch(
    () => ({}),
  );
  if (response.status === 401) endSession(`The ledger did not accept your sign-in: ${error}.`);
  throw new Error(error);
}

export const ask = async (path, options) => read(await send(path, options));

export const download = async (path, query) => (await send(path, { query })).blob();
