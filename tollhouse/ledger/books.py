"""Loads accounts for one transaction, and writes what changed as entries that sum to zero."""

from collections.abc import Collection, Iterable
from operator import attrgetter
from typing import Any

import sqlalchemy as sa

from tollhouse.ledger import overdrafts, revisions, schema
from tollhouse.ledger.balances import Account, Balances, House
from tollhouse.ledger.database import Session
from tollhouse.ledger.errors import LedgerError, NotFound
from tollhouse.ledger.money import MAX_VOLUME
from tollhouse.ledger.names import check_account
from tollhouse.ledger.periods import DAY
from tollhouse.ledger.schema import HOUSE, Kind, Pocket, accounts, debts, house

_account_row = attrgetter(*accounts.c.keys())
_CREDIT, _EARNINGS, _HELD = map(int, schema.ACCOUNT_POCKETS)
_DAMAGED = "the ledger is damaged, so nothing was written: run `audit`"


def find_account(session: Session, name: str) -> sa.Row[Any]:
    check_account(name)
    row = session.execute(accounts.select().where(accounts.c.name == name)).first()
    if row is None:
        raise NotFound(f"there is no account {name!r}")
    return row


class Books:
    """Good for one `post` or `save`."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._house = session.execute(house.select()).one()
        self._loaded: dict[int, Account] = {}
        self._stored: dict[int, Any] = {}
        self._stored_debts: dict[int, list[tuple[int, ...]]] = {}
        self._next_account = session.next_id(accounts)
        self.transaction_id: int = self._house.last_transaction + 1
        self.room: int = MAX_VOLUME - self._house.volume
        self.pockets = Balances(
            House(self._house.platform, self._house.invoiced, self._house.outside), self.account
        )

    def account(self, account_id: int) -> Account:
        if account_id not in self._loaded and not self._load(accounts.c.id, [account_id]):
            raise LedgerError(_DAMAGED)
        return self._loaded[account_id]

    def open_accounts(self, names: Collection[str]) -> dict[str, Account]:
        """The named accounts, new ones included. Call it once."""
        named = {account.name: account for account in self._load(accounts.c.name, names)}
        for name in names:
            if name not in named:
                named[name] = self._loaded[self._next_account] = Account(self._next_account, name)
                self._next_account += 1
        return named

    def open_account(self, name: str) -> Account:
        check_account(name)
        return self.open_accounts([name])[name]

    def is_new(self, account: Account) -> bool:
        return account.id not in self._stored

    def _load(self, column: sa.Column[Any], values: Iterable[Any]) -> list[Account]:
        rows = self._session.among(accounts.select(), column, values)
        debtors = []
        for row in map(tuple, rows):
            if row[0] not in self._loaded:
                account = self._loaded[row[0]] = Account(*row)
                self._stored[account.id] = row
                if account.credit < 0:
                    debtors.append(account.id)
        oldest_first = debts.select().order_by(debts.c.payer_id, debts.c.position)
        for debt in map(tuple, self._session.among(oldest_first, debts.c.payer_id, debtors)):
            payer_id, creditor_id, _, credits = debt
            self._loaded[payer_id].debts[creditor_id] = credits
            self._stored_debts.setdefault(payer_id, []).append(debt)
        for account in map(self._loaded.__getitem__, debtors):
            if sum(account.debts.values()) != -account.credit:
                raise LedgerError(_DAMAGED)
        return [self._loaded[row[0]] for row in rows]

    def post(self, kind: Kind, credits: int, parties: Collection[int], **details: Any) -> None:
        """Records what has moved as one transaction.

        Each of `parties` gets an entry even if it is zero, by which its statement finds this.
        """
        if credits > self.room:
            raise LedgerError(f"the ledger is full: it can total {MAX_VOLUME:,} credits")
        entries = self._entries(parties)
        if sum(entry[-1] for entry in entries):
            raise LedgerError("the transaction does not sum to zero, so nothing was written")
        session, now = self._session, self.pockets.house
        record = {"id": self.transaction_id, "time": session.now, "kind": kind, "credits": credits}
        session.execute(schema.transactions.insert(), record | details)
        session.append(schema.entries, entries)
        self._total_day(entries)
        totals = {pocket.column: getattr(now, pocket.column) for pocket in schema.HOUSE_POCKETS}
        totals |= {"volume": self._house.volume + credits, "last_transaction": self.transaction_id}
        session.execute(house.update(), totals)
        self.save()

    def _total_day(self, entries: list[tuple[int, int, int, int]]) -> None:
        changes: dict[int, int] = {}
        for account_id, _, _, credits in entries:
            changes[account_id] = changes.get(account_id, 0) + credits
        changes.pop(HOUSE, None)
        day, number = self._session.now // DAY, self.transaction_id
        rows = [(account_id, day, change, number, number) for account_id, change in changes.items()]
        self._session.upsert(schema.daily_balances, rows)

    def _entries(self, parties: Collection[int]) -> list[tuple[int, int, int, int]]:
        transaction = self.transaction_id
        entries = []
        pocket: Pocket
        for pocket in schema.HOUSE_POCKETS:
            before = getattr(self._house, pocket.column)
            if change := getattr(self.pockets.house, pocket.column) - before:
                entries.append((HOUSE, transaction, int(pocket), change))
        for account_id, account in sorted(self._loaded.items()):
            stored = self._stored.get(account_id)
            credit, earnings, held = stored[2:5] if stored else (0, 0, 0)
            if account.credit != credit or account_id in parties:
                entries.append((account_id, transaction, _CREDIT, account.credit - credit))
            if account.earnings != earnings:
                entries.append((account_id, transaction, _EARNINGS, account.earnings - earnings))
            if account.held != held:
                entries.append((account_id, transaction, _HELD, account.held - held))
        return entries

    def save(self) -> None:
        """Writes the accounts alone, for a change that moves no credit."""
        changed, debt_rows, rewritten = [], [], []
        for account in self._loaded.values():
            if _account_row(account) != self._stored.get(account.id):
                changed.append(account)
            stored = self._stored_debts.get(account.id, [])
            if account.debts or stored:
                current = [
                    (account.id, creditor, position, credits)
                    for position, (creditor, credits) in enumerate(account.debts.items())
                ]
                if current != stored:
                    rewritten.append(account.id)
                    debt_rows += current
        if changed:
            self._write_accounts(changed)
        self._session.among(debts.delete(), debts.c.payer_id, rewritten)
        self._session.append(debts, debt_rows)

    def _write_accounts(self, changed: list[Account]) -> None:
        numbers = revisions.allot(self._session, len(changed))
        for account, number in zip(changed, numbers, strict=True):
            account.changed = number
        self._session.upsert(accounts, list(map(_account_row, changed)))
        stored = [Account(*self._stored[each.id]) for each in changed if each.id in self._stored]
        before, after = self._overdrawn(stored), self._overdrawn(changed)
        if before != after:
            count = self._house.overdrawn + len(after) - len(before)
            totals = {"overdrawn": count, "blocking_changed": numbers[-1]}
            self._session.execute(house.update(), totals)

    def _overdrawn(self, among: list[Account]) -> dict[int, int]:
        default = self._house.default_overdraft
        return {
            each.id: each.credit
            for each in among
            if each.credit < -overdrafts.limit(each.overdraft, default)
        }
