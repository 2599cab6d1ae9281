// Puts each problem beside its field, or as near to it as the form goes.

import { fill } from "./shared/dom.js";

const stepName = (step) => (typeof step === "number" ? `item ${step + 1}` : step);

export function clearProblems(form) {
  for (const each of form.querySelectorAll("p.error")) fill(each);
  for (const each of form.querySelectorAll("[aria-invalid]")) each.removeAttribute("aria-invalid");
}

/** `top` is the field of the whole request. */
export function showProblems(form, top, problems) {
  for (const { path, message } of problems) {
    let [field, depth] = [top, 0];
    while (depth < path.length && field.child?.(path[depth])) field = field.child(path[depth++]);
    const below = path.slice(depth).map(stepName).join(" › ");
    field.errors.append(`${below && `${below}: `}${message}\n`);
    (field.input ?? field.node)?.setAttribute("aria-invalid", "true");
  }
  form.querySelector("[aria-invalid]")?.focus();
}
