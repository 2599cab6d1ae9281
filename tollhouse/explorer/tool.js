// One tool: what it is, and its arguments as fields or as JSON.

import { credits, money } from "./amounts.js";
import { el, fill } from "./shared/dom.js";
import { jsonControl, schemaFields } from "./form.js";
import { indented } from "./json.js";

const pretty = (json) => indented(json).map(([text]) => text).join("");

export const priceTag = (tool) =>
  tool.price
    ? el("span.price", {}, credits(tool.price), " ", el("span.hint", {}, tool.price.pounds))
    : el("span.price.free", {}, "Free");

/** `onCall` gets the arguments as JSON text. */
export function toolCard(tool, onCall) {
  const fields = schemaFields(tool.schema);
  const inputs = el("div");
  const toggle = fields && el("button.link", { type: "button", onclick: switchEditor });
  let editor;
  let draft; // JSON that was edited is kept until the form changes

  function showJson(text) {
    if (draft?.from !== text) draft = { from: text, ...jsonControl(text, "{}") };
    editor = draft;
    editor.node.id = "arguments";
    const label = el("label", { for: "arguments" }, "Arguments ", el("span.hint", {}, "JSON"));
    fill(inputs, el("div.field", {}, label, editor.node));
  }

  function switchEditor() {
    if (editor === fields) showJson(pretty(fields.json() || "{}"));
    else fill(inputs, (editor = fields).nodes);
    toggle.textContent = editor === fields ? "Edit as JSON" : "Back to the form";
  }

  if (fields) switchEditor();
  else showJson("");

  const label = tool.price ? `Call for ${money(tool.price)}` : "Call for free";
  const form = el(
    "form",
    {
      onsubmit(event) {
        event.preventDefault();
        onCall(editor.json() || "{}");
      },
      onkeydown(event) {
        if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
        event.preventDefault();
        form.requestSubmit();
      },
    },
    inputs,
    el(
      "div.actions",
      {},
      el("button.primary", {}, label),
      el("kbd", {}, "Ctrl + Enter"),
      el("span.gap"),
      toggle,
    ),
  );
  return el(
    "section.card",
    {},
    el("div.row", {}, el("h3", {}, tool.title || tool.name), el("code.route", {}, tool.route)),
    tool.description && el("p.description", {}, tool.description),
    tool.access && el("p.hint", {}, `It requires ${tool.access}.`),
    form,
  );
}
