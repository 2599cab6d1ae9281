// The account's API keys, and revoking one.

import { ask } from "./api.js";
import { showDialog } from "./dialog.js";
import { askForKey } from "./new-key.js";
import { empty, loader, section } from "./section.js";
import { el } from "./shared/dom.js";
import { table } from "./table.js";
import { day, hint, name, number } from "./words.js";

const STATES = { active: "good", exhausted: "warn", expired: "open", revoked: "open" };

function describe(key) {
  const apps = key.apps ? name(key.apps.join(", ")) : "any app";
  return [name(key.name ?? "Unnamed"), hint(el("code", {}, key.id), " · for ", apps)];
}

const spent = ({ spent, cap }) => [
  `${number(spent)} of ${number(cap)}`,
  el("meter", { value: spent, max: cap, "aria-hidden": "true" }),
];

function askToRevoke(key, onRevoked) {
  async function work() {
    await ask(`/api-keys/${key.id}`, { method: "DELETE" });
    dialog.close();
    await onRevoked();
  }
  const content = [
    el("p", {}, name(key.name ?? "Unnamed"), " ", el("code", {}, key.id)),
    el("p.hint", {}, "It usually stops paying within seconds. This cannot be undone."),
  ];
  const action = [el("button.danger", {}, "Revoke"), work];
  const dialog = showDialog("Revoke this key?", content, { action });
}

export function keysSection() {
  const make = el(
    "button.primary",
    { type: "button", onclick: () => askForKey(list.load) },
    "New key",
  );
  function revoker(key) {
    if (key.state === "revoked" || key.state === "expired") return null;
    const onclick = () =>
      askToRevoke(key, () => {
        make.focus(); // the button that had it is about to go
        return list.load();
      });
    const label = `Revoke ${key.name ?? key.id}`;
    return el("button.link", { type: "button", "aria-label": label, onclick }, "Revoke");
  }
  const columns = [
    ["Key", "wide", describe],
    ["Spent", "short", spent],
    ["Expires", "short", (key) => day(key.expires)],
    ["State", "short", ({ state }) => el(`span.pill.${STATES[state]}`, {}, state)],
    ["Action", "number", revoker],
  ];
  const list = loader(async () => {
    const { api_keys } = await ask("/api-keys");
    return api_keys.length ? table("API keys", columns, api_keys) : empty("You have no keys.");
  });
  list.load();
  const purpose = el("p.hint", {}, "A key pays from your balance, and never more than its cap.");
  return section("API keys", el("div.card", {}, el("div.row", {}, purpose, make), list.node));
}
