// Spending by day and tool: a chart, and the same figures as a table.

import { ask } from "./api.js";
import { chart } from "./chart.js";
import { choice, empty, loader, section } from "./section.js";
import { el, fill } from "./shared/dom.js";
import { credits } from "./shared/money.js";
import { table } from "./table.js";
import { amount, day, daysAgo, number, sum, toolName } from "./words.js";

const NAMED_SERIES = 5;
const PERIODS = [7, 30, 90].map((days) => [days, `Last ${days} days`]);
const COLUMNS = [
  ["Day", "short", (row) => day(row.day)],
  ["Tool", "wide", toolName],
  ["Calls", "number", (row) => number(row.calls)],
  ["Fees", "number", (row) => number(row.fees)],
  ["Refunds", "number", (row) => number(row.refunds)],
];

const fees = (rows) => sum(rows, (row) => row.fees);

function series(label, rows) {
  const byDay = new Map();
  for (const row of rows) byDay.set(row.day, (byDay.get(row.day) ?? 0n) + row.fees);
  return { label, total: fees(rows), byDay };
}

function dearestFirst(rows) {
  const paid = rows.filter((row) => row.fees);
  const tools = [...Map.groupBy(paid, ({ app, tool }) => JSON.stringify([app, tool])).values()];
  tools.sort((one, other) => Number(fees(other) - fees(one)));
  const rest = tools.splice(NAMED_SERIES);
  const named = tools.map((each) => series(toolName(each[0]), each));
  return rest.length ? [...named, series(`${rest.length} more`, rest.flat())] : named;
}

export function spendingSection() {
  const total = el("p");
  const period = choice("Period of spending", PERIODS, 30, () => content.load());
  const content = loader(async () => {
    const length = Number(period.value);
    const days = Array.from({ length }, (_, place) => daysAgo(length - 1 - place));
    const { spending } = await ask("/spending", { query: { since: days[0], until: days.at(-1) } });
    const calls = sum(spending, (row) => row.calls);
    const refunds = sum(spending, (row) => row.refunds);
    if (length === Number(period.value)) {
      const counted = ` for ${number(calls)} ${calls === 1n ? "call" : "calls"}`;
      fill(
        total,
        amount(fees(spending)),
        counted,
        refunds > 0n && `; ${credits(refunds)} refunded`,
      );
    }
    if (!spending.length) return empty(`Nothing was spent in the last ${length} days.`);
    const description = `Fees by day and tool: ${credits(fees(spending))} in ${length} days. The table below has the figures.`;
    const figures = table("Spending by day and tool", COLUMNS, spending.toReversed());
    return [
      ...chart(days, dearestFirst(spending), description),
      el("details", {}, el("summary", {}, "Show as a table"), figures),
    ];
  });
  content.load();
  const top = el("div.row", {}, total, el("div.controls", {}, period));
  return section("Spending", el("div.card", {}, top, content.node));
}
