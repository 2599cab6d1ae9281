"""Checks three records against each other: the entries, the running totals, and the fees and
transfers that the entries stand for. It shares no arithmetic with the code that wrote them but
the rounding rule.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import sqlalchemy as sa

from tollhouse.ledger import overdrafts
from tollhouse.ledger.database import Session
from tollhouse.ledger.money import MAX_INTEGER, owner_share
from tollhouse.ledger.periods import DAY
from tollhouse.ledger.schema import (
    ACCOUNT_POCKETS,
    HOUSE,
    HOUSE_POCKETS,
    Kind,
    Pocket,
    accounts,
    api_keys,
    daily_balances,
    daily_earnings,
    daily_spending,
    debts,
    entries,
    fees,
    house,
    registrations,
    tools,
    transactions,
)
from tollhouse.wire.price import usage_in

MAX_LISTED = 100
# An owner's own calls are under no limit, so their sum could pass 64 bits.
_CHARGED = sa.case((fees.c.payer_id == registrations.c.owner_id, 0), else_=fees.c.credits)

# What one credit of each transfer does to: its account, platform, invoiced, outside.
_EFFECTS: dict[tuple[str, str | None], tuple[int, int, int, int]] = {
    (Kind.TOPUP, None): (1, 0, 0, -1),
    (Kind.REVERSAL, Kind.TOPUP): (-1, 0, 0, 1),
    (Kind.BILL, None): (-1, 1, 0, 0),
    (Kind.REVERSAL, Kind.BILL): (1, -1, 0, 0),
    (Kind.INVOICE, None): (-1, 0, 1, 0),
    (Kind.PAID, Kind.INVOICE): (0, 0, -1, 1),
    (Kind.VOID, Kind.INVOICE): (1, 0, -1, 0),
}


@dataclass(frozen=True, slots=True)
class Audit:
    transactions: int
    fees: int
    accounts: int
    differences: int
    listed: list[str]  # the first of them

    @property
    def ok(self) -> bool:
        return not self.differences


def audit(session: Session) -> Audit:
    differences, listed = 0, []
    for difference in _Auditor(session).differences():
        differences += 1
        if differences <= MAX_LISTED:
            listed.append(difference)
    counted = (_count(session, table) for table in (transactions, fees, accounts))
    return Audit(next(counted), next(counted), next(counted), differences, listed)


def _count(session: Session, table: sa.Table) -> int:
    return session.execute(sa.select(sa.func.count()).select_from(table)).scalar_one()


def _compare(what: str, stored: int, source: str, recomputed: int) -> Iterator[str]:
    if stored != recomputed:
        yield f"{what} is {stored:,}, but {source} give {recomputed:,}"


class _Auditor:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._house = session.execute(house.select()).one()
        self._entered = self._sums(entries.c.credits, entries.c.account_id, entries.c.pocket)
        # From fees and transfers alone:
        self._balance: Counter[int] = Counter()  # without the share of net fees
        self._net_fees: Counter[int] = Counter()
        self._house_pockets: Counter[Pocket] = Counter()

    def differences(self) -> Iterator[str]:
        return chain(
            self._transactions(),
            self._settlements(),
            self._fees(),
            self._refunds(),
            self._transfers(),
            self._accounts(),
            self._house_totals(),
            self._days(),
            self._usage(),
            self._api_keys(),
        )

    def _sums(self, value: sa.Column[int], *keys: sa.Column[int]) -> Counter[tuple[int, ...]]:
        query = sa.select(*keys, sa.func.sum(value)).group_by(*keys)
        return Counter({tuple(key): int(total) for *key, total in self._session.stream(query)})

    def _transactions(self) -> Iterator[str]:
        total = sa.func.sum(entries.c.credits)
        sums = sa.select(entries.c.transaction_id, total).group_by(entries.c.transaction_id)
        for number, excess in self._session.stream(sums.having(total != 0)):
            yield f"transaction {number} sums to {int(excess):,}, not zero"
        entered, recorded = sa.select(entries.c.transaction_id), sa.select(transactions.c.id)
        for (number,) in self._session.stream(entered.except_(recorded)):
            yield f"transaction {number} has entries but no record"
        for (number,) in self._session.stream(recorded.except_(entered)):
            yield f"transaction {number} has no entries"
        count, volume = self._session.execute(
            sa.select(sa.func.count(), sa.func.sum(transactions.c.credits))
        ).one()
        last = self._house.last_transaction
        yield from _compare("the number of transactions", last, "their records", count)
        yield from _compare("the total", self._house.volume, "the transactions", int(volume or 0))

    def _owned_fees(self, *columns: Any) -> sa.Select[*tuple[Any, ...]]:
        return (
            sa.select(*columns)
            .select_from(fees)
            .outerjoin(tools, tools.c.id == fees.c.tool_id)
            .outerjoin(registrations, registrations.c.id == tools.c.registration_id)
        )

    def _settlements(self) -> Iterator[str]:
        itemised = self._owned_fees(fees.c.transaction_id, sa.func.sum(_CHARGED))
        booked = sa.select(*transactions.c["id", "credits"]).filter_by(kind=Kind.SETTLEMENT)
        both = sa.union_all(itemised.group_by(fees.c.transaction_id), booked).subquery()
        number, credits = both.c
        unequal = (sa.func.count() != 2) | (sa.func.min(credits) != sa.func.max(credits))
        for (found,) in self._session.stream(sa.select(number).group_by(number).having(unequal)):
            yield f"settlement {found} is not the sum of its fees"
        # Positions run from 0, which shows a missing fee even if it cost nothing.
        holed = sa.func.count() != sa.func.max(fees.c.position) + 1
        pages = sa.select(fees.c.transaction_id).group_by(fees.c.transaction_id)
        for (found,) in self._session.stream(pages.having(holed)):
            yield f"settlement {found} has lost or gained a fee"

    def _fees(self) -> Iterator[str]:
        twice = sa.select(fees.c.call_id).group_by(fees.c.call_id).having(sa.func.count() > 1)
        for (call,) in self._session.stream(twice):
            yield f"call {call.hex()} was settled more than once"
        parties = fees.c.payer_id, registrations.c.owner_id
        query = self._owned_fees(*parties, sa.func.sum(_CHARGED)).group_by(*parties)
        for payer, owner, credits in self._session.stream(query):
            if owner is None:
                yield f"fees of {int(credits):,} credits name no registered tool"
            elif payer != owner:
                self._balance[payer] -= int(credits)
                self._net_fees[owner] += int(credits)

    def _refunds(self) -> Iterator[str]:
        refund = transactions.c
        query = (
            sa.select(
                *refund["id", "account_id", "credits"],
                *fees.c["payer_id", "credits"],
                registrations.c.owner_id,
            )
            .select_from(transactions)
            .outerjoin(fees, fees.c.call_id == refund.call_id)
            .outerjoin(tools, tools.c.id == fees.c.tool_id)
            .outerjoin(registrations, registrations.c.id == tools.c.registration_id)
            .where(refund.kind == Kind.REFUND)
        )
        for number, account, credits, payer, fee, owner in self._session.stream(query):
            if (account, credits) != (payer, fee) or owner in (None, payer):
                yield f"refund {number} does not match a fee"
            else:
                self._balance[payer] += credits
                self._net_fees[owner] -= credits

    def _transfers(self) -> Iterator[str]:
        transfer, earlier = transactions.c, transactions.alias()
        same = (
            (earlier.c.id == transfer.closes)
            & (earlier.c.account_id == transfer.account_id)
            & (earlier.c.credits == transfer.credits)
        )
        query = (
            sa.select(*transfer["id", "kind", "account_id", "credits"], earlier.c.kind)
            .select_from(transactions)
            .outerjoin(earlier, same)
            .where(transfer.kind.not_in([Kind.SETTLEMENT, Kind.REFUND]))
        )
        for number, kind, account, credits, closed in self._session.stream(query):
            if (kind, closed) not in _EFFECTS:
                yield f"transaction {number} ({kind}) does not match the one that it closes"
                continue
            to_account, *to_house = _EFFECTS[kind, closed]
            self._balance[account] += to_account * credits
            for pocket, effect in zip(HOUSE_POCKETS, to_house, strict=True):
                self._house_pockets[pocket] += effect * credits
        cashed = (
            sa.select(transfer.id)
            .join(
                entries,
                (entries.c.account_id == transfer.account_id)
                & (entries.c.transaction_id == transfer.id),
            )
            .where(transfer.kind == Kind.INVOICE, entries.c.credits != 0)
            .where(entries.c.pocket != int(Pocket.EARNINGS))
        )
        for (number,) in self._session.stream(cashed):
            yield f"invoice {number} cashed out something other than earnings"

    def _accounts(self) -> Iterator[str]:
        owes = self._sums(debts.c.credits, debts.c.payer_id)
        owed = self._sums(debts.c.credits, debts.c.creditor_id)
        for row in self._session.stream(accounts.select()):
            its = f"account {row.name!r}:"
            for pocket in ACCOUNT_POCKETS:
                stored, entered = getattr(row, pocket.column), self._take_entered(row.id, pocket)
                yield from _compare(f"{its} {pocket.column}", stored, "its entries", entered)
            net = self._net_fees.pop(row.id, 0)
            share = owner_share(net)
            self._house_pockets[Pocket.PLATFORM] += net - share
            balance = row.credit + row.earnings + row.held
            due = self._balance.pop(row.id, 0) + share
            unfunded = owed.pop((row.id,), 0)
            held = share - owner_share(net - unfunded)
            debt = owes.pop((row.id,), 0)
            yield from _compare(f"{its} balance", balance, "its fees and transfers", due)
            yield from _compare(f"{its} net fees", row.net_fees, "its fees and refunds", net)
            yield from _compare(f"{its} unfunded", row.unfunded, "its payers' debts", unfunded)
            yield from _compare(f"{its} held", row.held, "its payers' debts", held)
            yield from _compare(f"{its} debt", max(-row.credit, 0), "the debts recorded", debt)
            if row.earnings < 0 or (row.earnings and row.credit < 0):
                yield f"{its} earnings of {row.earnings:,} beside credit of {row.credit:,}"
        owed.pop((HOUSE,), 0)
        for number in {*self._balance, *self._net_fees, *chain(*owes, *owed)}:
            yield f"account number {number} is used but does not exist"

    def _house_totals(self) -> Iterator[str]:
        for pocket in HOUSE_POCKETS:
            what, stored = f"the {pocket.column} total", getattr(self._house, pocket.column)
            yield from _compare(what, stored, "its entries", self._take_entered(HOUSE, pocket))
            yield from _compare(what, stored, "fees and transfers", self._house_pockets[pocket])
        stored, default = self._house.overdrawn, self._house.default_overdraft
        overdrawn = overdrafts.count_overdrawn(self._session, default)
        yield from _compare("the number of overdrawn accounts", stored, "their debts", overdrawn)
        for number, unknown in self._entered:
            yield f"there are entries for pocket {unknown} of account number {number}, unknown"

    def _days(self) -> Iterator[str]:
        day = (transactions.c.time // sa.literal_column(str(DAY), sa.Integer)).label("day")
        number, zero = transactions.c.id, sa.literal_column("0", sa.Integer)
        moved = sa.func.sum(entries.c.credits), sa.func.min(number), sa.func.max(number)
        balances = (
            sa.select(entries.c.account_id, day, *moved)
            .join(transactions, number == entries.c.transaction_id)
            .where(entries.c.account_id != HOUSE)
            .group_by(entries.c.account_id, "day")
        )
        yield from self._same_rows(daily_balances, balances, "the entries")

        key = fees.c.payer_id, day, fees.c.tool_id
        paid = self._paid_fees(*key, (zero + 1).label("calls"), fees.c.credits, zero.label("back"))
        refunded = sa.select(*key, zero, zero, fees.c.credits).join_from(
            transactions, fees, fees.c.call_id == transactions.c.call_id
        )
        items = list(sa.union_all(paid, refunded).subquery().c)
        spending = sa.select(*items[:3], *map(sa.func.sum, items[3:])).group_by(*items[:3])
        yield from self._same_rows(daily_spending, spending, "the fees and refunds")

        spent = daily_spending.c
        sums = map(sa.func.sum, spent["calls", "fees", "refunds"])
        earned = sa.select(spent.tool_id, spent.day, *sums).group_by(spent.tool_id, spent.day)
        yield from self._same_rows(daily_earnings, earned, "the payers' totals")

    def _paid_fees(self, *columns: Any) -> sa.Select[*tuple[Any, ...]]:
        return (
            self._owned_fees(*columns)
            .join(transactions, transactions.c.id == fees.c.transaction_id)
            .where(fees.c.payer_id != registrations.c.owner_id)
        )

    def _same_rows(
        self, table: sa.Table, recomputed: sa.Select[*tuple[Any, ...]], source: str
    ) -> Iterator[str]:
        stored = sa.select(*list(table.c)[: len(recomputed.selected_columns)])
        both = list(sa.union_all(stored, recomputed).subquery().c)
        alone = sa.select(*both).group_by(*both).having(sa.func.count() != 2).subquery()
        names = table.primary_key.columns.keys()
        for key in self._session.stream(sa.select(*list(alone.c)[: len(names)]).distinct()):
            where = ", ".join(f"{name} {value}" for name, value in zip(names, key, strict=True))
            yield f"{table.name} differs from {source} at {where}"

    def _usage(self) -> Iterator[str]:
        counted: defaultdict[tuple[int, int], Counter[str]] = defaultdict(Counter)
        metered = self._paid_fees(fees.c.tool_id, transactions.c.time, fees.c.usage)
        for tool, time, usage in self._session.stream(metered.where(fees.c.usage.is_not(None))):
            counted[tool, time // DAY].update(usage_in(usage))
        for row in self._session.stream(daily_earnings.select()):
            if usage_in(row.usage or "") != dict(counted.get((row.tool_id, row.day), {})):
                yield f"the usage of tool {row.tool_id} on day {row.day} is not that of its fees"

    def _api_keys(self) -> Iterator[str]:
        # Own calls count here, so the sum is taken in two halves.
        half, key = 2**26, (fees.c.api_key, fees.c.payer_id)
        sums = sa.func.sum(fees.c.credits // half), sa.func.sum(fees.c.credits % half)
        named = sa.select(*key, *sums).where(fees.c.api_key.is_not(None)).group_by(*key)
        spent = {
            (key_id, payer): min(int(high) * half + int(low), MAX_INTEGER)
            for key_id, payer, high, low in self._session.stream(named)
        }
        for row in self._session.stream(api_keys.select()):
            due = spent.get((row.id, row.account_id), 0)
            yield from _compare(f"API key {row.id}: spent", row.spent, "its fees", due)

    def _take_entered(self, account_id: int, pocket: Pocket) -> int:
        return self._entered.pop((account_id, pocket), 0)
