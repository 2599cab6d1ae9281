// A modal form. It leaves the page when it closes, with whatever it showed.

import { attempt, problemLine } from "./section.js";
import { byId, el } from "./shared/dom.js";

/** `action` is [button, work]. If the work fails, the dialog says why. */
export function showDialog(title, content, { action, dismiss = "Cancel" }) {
  const [button, work] = action;
  const problem = problemLine();
  const onsubmit = attempt(problem, work);
  const close = el("button", { type: "button", onclick: () => dialog.close() }, dismiss);
  const form = el(
    "form",
    { onsubmit },
    el("h2.title", {}, title),
    content,
    problem,
    el("div.actions", {}, close, button),
  );
  const dialog = el("dialog", { "aria-label": title }, form);
  dialog.addEventListener("close", () => dialog.remove());
  byId("account").append(dialog);
  dialog.showModal();
  return dialog;
}
