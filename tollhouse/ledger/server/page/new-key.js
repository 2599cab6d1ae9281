// Asks for a new key's terms, then shows its secret, once.

import { ask } from "./api.js";
import { showDialog } from "./dialog.js";
import { el, fill } from "./shared/dom.js";
import { money } from "./shared/money.js";

function field(label, attributes, help) {
  const id = `key-${attributes.name}`;
  const input = el("input", {
    id,
    autocomplete: "off",
    "aria-describedby": `${id}-help`,
    ...attributes,
  });
  const hint = el("p.hint", { id: `${id}-help` }, help);
  return { input, hint, node: el("div.field", {}, el("label", { for: id }, label), input, hint) };
}

function showSecret({ key }) {
  const secret = el(
    "textarea.code",
    { id: "secret", readonly: true, "aria-label": "The key" },
    key,
  );
  const copy = el("button.primary", {}, "Copy");
  async function work() {
    secret.select();
    await navigator.clipboard.writeText(key);
    fill(copy, "Copied");
  }
  const advice = "This is the only time that it is shown. Send it wherever a bearer token goes.";
  showDialog("Your new key", [el("p.hint", {}, advice), secret], {
    action: [copy, work],
    dismiss: "Done",
  });
  secret.select();
}

export function askForKey(onMade) {
  const whole = { type: "number", required: true, min: 1 };
  const name = field("Name", { name: "name", maxlength: 100 }, "To tell it from your other keys.");
  const cap = field("Cap, in credits", { name: "cap", ...whole, max: Number.MAX_SAFE_INTEGER });
  const days = field("Days until it expires", { name: "days", ...whole, max: 366, value: 30 });
  const apps = field("Apps", { name: "apps" }, "Names, with commas between. Empty means any app.");
  cap.input.oninput = () => {
    const most = cap.input.validity.valid && money(cap.input.valueAsNumber);
    fill(cap.hint, most ? `It can spend ${most} in all.` : "1,000,000 credits are £1.");
  };
  cap.input.oninput();

  async function work() {
    const listed = apps.input.value.split(",").map((each) => each.trim());
    const body = {
      name: name.input.value.trim() || null,
      cap: cap.input.valueAsNumber,
      days: days.input.valueAsNumber,
      apps: apps.input.value.trim() ? listed.filter(Boolean) : null,
    };
    const made = await ask("/api-keys", { method: "POST", body });
    dialog.close();
    showSecret(made);
    onMade();
  }
  const fields = [name, cap, days, apps].map(({ node }) => node);
  const dialog = showDialog("New API key", fields, {
    action: [el("button.primary", {}, "Make key"), work],
  });
}
