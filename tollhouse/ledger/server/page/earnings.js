// What an owner's apps earned, and the invoices that cashed it out.

import { ask } from "./api.js";
import { choice, empty, loader, section } from "./section.js";
import { el, fill } from "./shared/dom.js";
import { pounds } from "./shared/money.js";
import { table } from "./table.js";
import {
  amount,
  day,
  daysAgo,
  hint,
  month,
  name,
  number,
  sum,
  toolName,
  usageText,
} from "./words.js";

const PERIODS = [
  [30, "Last 30 days"],
  [365, "Last 365 days"],
  [0, "All time"],
];
const LABELS = {
  tool: ["Tool", "wide", (row) => [toolName(row), hint(usageText(row.usage))]],
  day: ["Day", "wide", (row) => day(row.day)],
  month: ["Month", "wide", (row) => month(row.month)],
};
const FIGURES = [
  ["Calls", "number", (row) => number(row.calls)],
  ["Fees", "number", (row) => number(row.fees)],
  ["Refunds", "number", (row) => number(row.refunds)],
  ["Platform's share", "number", (row) => number(row.platform)],
  ["Earned", "number", (row) => el("strong", {}, number(row.earnings))],
];
const STATES = { issued: "warn", paid: "good", void: "open" };
const INVOICES = [
  ["Invoice", "wide", (each) => [`No. ${each.invoice}`, each.note && hint(name(each.note))]],
  ["Issued", "short", (each) => day(each.issued)],
  ["State", "short", ({ state }) => el(`span.pill.${STATES[state]}`, {}, state)],
  ["Amount", "number", ({ credits }) => [number(credits), hint(pounds(credits))]],
];

export function earningsSection() {
  const total = el("p");
  const groupings = Object.keys(LABELS).map((by) => [by, `By ${by}`]);
  const grouping = choice("Grouping of earnings", groupings, "tool", () => content.load());
  const period = choice("Period of earnings", PERIODS, 30, () => content.load());
  const content = loader(async () => {
    const [by, days] = [grouping.value, Number(period.value)];
    const { earnings } = await ask("/earnings", {
      query: { by, since: days && daysAgo(days - 1) },
    });
    if (days === Number(period.value)) {
      fill(total, amount(sum(earnings, (row) => row.earnings)), " earned");
    }
    if (!earnings.length) return empty("Your apps earned nothing in this period.");
    return table(
      "Earnings",
      [LABELS[by], ...FIGURES],
      by === "tool" ? earnings : earnings.reverse(),
    );
  });
  content.load();
  const top = el("div.row", {}, total, el("div.controls", {}, grouping, period));
  return section("Earnings", el("div.card", {}, top, content.node));
}

export function invoicesSection() {
  const content = loader(async () => {
    const { invoices } = await ask("/invoices");
    if (!invoices.length)
      return empty("None yet. The platform issues one to cash out your earnings.");
    return table("Invoices", INVOICES, invoices.reverse());
  });
  content.load();
  return section("Invoices", el("div.card", {}, content.node));
}
