// Dates and amounts as the page writes them. The ledger's days are in UTC, and so are these.

import { el } from "./shared/dom.js";
import { credits, pounds } from "./shared/money.js";

const DAY_MS = 86_400_000;

const style = (parts) => {
  const format = new Intl.DateTimeFormat("en-GB", { timeZone: "UTC", ...parts });
  return (text) => format.format(new Date(text));
};

export const shortDay = style({ day: "numeric", month: "short" });
export const day = style({ dateStyle: "medium" });
export const month = style({ month: "long", year: "numeric" });
export const moment = style({ dateStyle: "medium", timeStyle: "short" });

/** As in "2027-01-04". */
export const daysAgo = (count) => new Date(Date.now() - count * DAY_MS).toISOString().slice(0, 10);

export const number = (count) => count.toLocaleString("en-GB");
export const signed = (count) => count.toLocaleString("en-GB", { signDisplay: "exceptZero" });
export const sum = (items, amount) => items.reduce((total, each) => total + amount(each), 0n);

/** Isolated, so that a name's own direction cannot reorder the figures beside it. */
export const name = (text) => el("bdi", {}, text);
export const toolName = ({ app, tool }) => el("span", {}, name(app), " / ", name(tool));
export const hint = (...parts) => el("span.hint", {}, ...parts);
export const amount = (count) => [el("strong", {}, credits(count)), ` (${pounds(count)})`];

export const usageText = (usage) =>
  Object.entries(usage ?? {})
    .map(([unit, count]) => `${number(count)} ${unit.replaceAll("_", " ")}`)
    .join(", ");
