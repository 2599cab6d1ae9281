// Stacked bars, one for each day.

import { el } from "./shared/dom.js";
import { credits } from "./shared/money.js";
import { hint, number, shortDay, sum } from "./words.js";

/** The least round figure that is not below `most`, and whose half is whole. */
function roundUp(most) {
  for (let power = 1n; ; power *= 10n) {
    const top = [2n, 4n, 6n, 8n, 10n].map((step) => step * power).find((each) => each >= most);
    if (top) return top;
  }
}

/** Each series is {label, total, byDay}, and there is a colour for six. */
export function chart(days, series, description) {
  const totals = days.map((day) => sum(series, ({ byDay }) => byDay.get(day) ?? 0n));
  const top = roundUp(totals.reduce((most, each) => (each > most ? each : most)));

  function part(day, { byDay }, index) {
    if (!byDay.get(day)) return null;
    const node = el(`div.series-${index}`);
    node.style.height = `${(100 * Number(byDay.get(day))) / Number(top)}%`;
    return node;
  }
  const bar = (day, place) =>
    el(
      "div.day",
      { title: `${shortDay(day)}: ${credits(totals[place])}` },
      series.map((each, index) => part(day, each, index)),
    );
  const labels = (texts) => texts.map((text) => el("span", {}, text));
  const key = ({ label, total }, index) =>
    el("li", {}, el(`span.swatch.series-${index}`), label, hint(number(total)));

  return [
    el(
      "div.chart",
      { role: "img", "aria-label": description },
      el("div.scale", {}, labels([top, top / 2n, 0n].map(number))),
      el("div.bars", {}, days.map(bar)),
      el("div.dates", {}, labels([days[0], days[days.length >> 1], days.at(-1)].map(shortDay))),
    ),
    el("ul.legend", {}, series.map(key)),
  ];
}
