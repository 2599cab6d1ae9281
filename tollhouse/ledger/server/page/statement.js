// The statement, newest line first, and its download.

import { ask, download } from "./api.js";
import { attempt, empty, loader, problemLine, section } from "./section.js";
import { el, save } from "./shared/dom.js";
import { rows, table } from "./table.js";
import { hint, moment, name, number, signed, toolName, usageText } from "./words.js";

const PAGE_LINES = 15;
const LATER_PAGE_LINES = 100;
const KINDS = {
  own_call: "Own call",
  earnings: "Earnings",
  earnings_refunded: "Earnings refunded",
  topup: "Top-up",
  refund: "Refund",
  bill: "Compute bill",
  reversal: "Correction",
  invoice: "Invoice issued",
  paid: "Invoice paid",
  void: "Invoice cancelled",
};

function describe(line) {
  const title = [KINDS[line.kind], line.tool && toolName(line)].filter(Boolean);
  const details = [
    line.note && name(line.note),
    usageText(line.usage),
    line.api_key && el("code", {}, line.api_key),
    line.call_id && el("code", {}, `call ${line.call_id}`),
  ].filter(Boolean);
  const joined = (parts, mark) => parts.flatMap((part) => [mark, part]).slice(1);
  return [...joined(title, ": "), hint(joined(details, " · "))];
}

const COLUMNS = [
  ["Booked (UTC)", "short", (line) => moment(line.time)],
  ["For", "wide", describe],
  [
    "Credits",
    "number",
    ({ credits }) => el(credits > 0n ? "span.gain" : "span", {}, signed(credits)),
  ],
  ["Balance", "number", (line) => number(line.balance)],
];

async function lines(period) {
  const page = (more) => ask("/statement", { query: { ...period, newest_first: true, ...more } });
  const first = await page({ limit: PAGE_LINES });
  const ends = `Opening balance ${number(first.opening)} · Closing balance ${number(first.closing)}`;
  const list = table("Statement", COLUMNS, first.lines);
  const problem = problemLine();
  let cursor = first.next;
  const onclick = attempt(problem, async () => {
    const next = await page({ limit: LATER_PAGE_LINES, cursor });
    const added = rows(COLUMNS, next.lines);
    list.tBodies[0].append(...added);
    cursor = next.next;
    older.hidden = !cursor;
    if (added.length) Object.assign(added[0], { tabIndex: -1 }).focus();
  });
  const older = el("button", { type: "button", hidden: !cursor, onclick }, "Show older");
  return [
    first.lines.length ? list : empty("Nothing was booked in this period."),
    el("div.actions", {}, older, el("span.gap"), hint(ends)),
    problem,
  ];
}

export function statementSection() {
  const date = () =>
    el("input", { type: "date", max: "9999-12-31", onchange: () => content.load() });
  const [since, until] = [date(), date()];
  const period = () => ({ since: since.value, until: until.value });
  const content = loader(() => lines(period()));
  const problem = problemLine();
  const onclick = attempt(problem, async () => {
    const file = ["statement", since.value, until.value].filter(Boolean).join("-");
    save([await download("/statement.csv", period())], `${file}.csv`);
  });
  content.load();
  const top = el(
    "div.row",
    {},
    el("div.controls", {}, el("label", {}, "From", since), el("label", {}, "To", until)),
    el("button", { type: "button", onclick }, "Download CSV"),
  );
  return section("Statement", el("div.card", {}, top, problem, content.node));
}
