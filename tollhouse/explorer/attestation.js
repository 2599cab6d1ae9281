// The checklist and the measurements.

import { el, facts } from "./shared/dom.js";

const OUTCOMES = {
  passed: ["good", "✓"],
  failed: ["bad", "✕"],
  "not pinned": ["open", "–"],
  "not checked": ["open", "?"],
};
const TEES = {
  tdx: "Intel TDX",
  "sev-snp": "AMD SEV-SNP",
  "azure-tdx": "Intel TDX on Azure",
  "azure-snp": "AMD SEV-SNP on Azure",
};

const teeName = (report) => TEES[report.tee] ?? report.tee;

/** Its class and its words. A simulation is never called verified. */
export function verdict(report) {
  if (!report?.verified) return ["bad", "Not verified"];
  return report.simulated ? ["warn", "Simulated"] : ["good", `Verified · ${teeName(report)}`];
}

function check({ name, outcome, detail }, simulated) {
  const [tone, mark] = OUTCOMES[outcome];
  const colour = simulated && tone === "good" ? "warn" : tone;
  const summary = el(
    "summary",
    {},
    el(`span.mark.${colour}`, { "aria-hidden": "true" }, mark),
    el("span.name", {}, name),
    el("span.outcome", {}, outcome),
  );
  const body = el("p.hint", {}, detail);
  return el("li", {}, el("details", { open: outcome === "failed" }, summary, body));
}

/** Shortened until it is opened. */
function measurement([name, value]) {
  const summary = el("summary", {}, el("span.name", {}, name), el("code", {}, value));
  return el("li", {}, el("details", {}, summary, el("p", {}, el("code", {}, value))));
}

export function attestationPanel(report) {
  if (!report) return el("p.card.hint", {}, "No evidence has been seen.");
  const measured = [
    ["Image", report.image_digest],
    ["Price list", report.manifest_hash],
    ...Object.entries(report.measurements).map(([name, value]) => [name.toUpperCase(), value]),
    ["Machine", report.machine],
    ["CA", report.ca],
    ["Publisher", report.release?.publisher],
  ];
  const summary = facts([
    ["Hardware", report.simulated ? `None: simulated ${teeName(report)}` : teeName(report)],
    ["Proved", report.proved],
    ["Still trusted", report.trusted?.join("; ")],
    ["Profile", report.profile],
    ["Advisories", report.advisories?.join(", ")],
    ["Command", report.command?.join(" ")],
    ["Volumes", report.volumes?.join(", ")],
  ]);
  const checks = report.checks.map((each) => check(each, report.simulated));
  return [
    el("div.card", {}, summary, el("ol.list", { id: "checks" }, checks)),
    el("h2", {}, report.verified ? "Measurements" : "Measurements, not proved"),
    el("ul.card.list", { id: "measured" }, measured.filter(([, value]) => value).map(measurement)),
  ];
}
