// The balance and its parts.

import { ask } from "./api.js";
import { loader, section } from "./section.js";
import { el } from "./shared/dom.js";
import { credits, pounds } from "./shared/money.js";

const figure = (title, count, remark) =>
  el(
    "div.card",
    {},
    el("dt", {}, title),
    el("dd.figure", {}, pounds(count)),
    el("dd.hint", {}, credits(count), remark && `, ${remark}`),
  );

function notice({ exists, spendable }) {
  if (spendable > 0n) return null;
  const why = exists ? "You have no credit to spend" : "You have no credit yet";
  return el("p.notice.warn", {}, `${why}, so priced calls are refused until a top-up.`);
}

export function balanceSection(onAccount) {
  const figures = loader(async () => {
    const account = await ask("");
    onAccount(account);
    const { balance, spendable, overdraft, earnings, held, owner } = account;
    const cards = [
      figure("Balance", balance),
      spendable > 0n && spendable !== balance && figure("Can be spent", spendable),
      overdraft > 0n && figure("Overdraft", overdraft),
      owner && figure("Can be cashed out", earnings),
      held > 0n && figure("Held back", held, "until your callers pay"),
    ];
    return [el("dl.figures", {}, cards), notice(account)];
  });
  figures.load();
  return section("Balance", figures.node);
}
