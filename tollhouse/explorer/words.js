// Prices, counts and sizes as people read them.

import { credits, money, pounds } from "./shared/money.js";
import { el } from "./shared/dom.js";

export const grouped = (count) => count.toLocaleString("en-GB");

export function bytes(count) {
  if (count < 1024) return `${count} ${count === 1 ? "byte" : "bytes"}`;
  const [size, unit] = count < 2 ** 20 ? [count / 1024, "KiB"] : [count / 2 ** 20, "MiB"];
  return `${grouped(Math.round(size * 10) / 10)} ${unit}`;
}

const upTo = (price) => (price.max ? "up to " : "");

export const most = (price) => price.max ?? price.credits;

export const priceText = (price) => upTo(price) + money(most(price));

/** With the pounds in a lighter type. */
export const priceNodes = (price) => [
  `${upTo(price)}${credits(most(price))} `,
  el("span.hint", {}, pounds(most(price))),
];

const unitName = (unit) => unit.replaceAll("_", " ");

const rate = (meter) =>
  meter.per === 1
    ? `${credits(meter.credits)} × ${unitName(meter.unit)}`
    : `${credits(meter.credits)} per ${grouped(meter.per)} ${unitName(meter.unit)}`;

/** Names and values, for `facts`. A flat price has none. */
export function rates(price) {
  const lines = (texts) => texts.length > 0 && texts.map((text) => el("div", {}, text));
  const base = price.max && price.credits ? [`${credits(price.credits)} a call`] : [];
  const sum = (meters) => meters?.length && lines([...base, ...meters.map(rate)]);
  return [
    ["Rates", sum(price.meters) || sum(price.at_least)],
    ["At least", price.meters && sum(price.at_least)],
  ];
}

export const usageText = (usage) =>
  Object.entries(usage)
    .map(([unit, count]) => `${unitName(unit)}: ${grouped(count)}`)
    .join(" · ");

/** On the wire, every price is in "credits". */
export const singular = (text) => text.replaceAll(/\b1 credits\b/g, "1 credit");
