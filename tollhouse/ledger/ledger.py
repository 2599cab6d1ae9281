"""The ledger's operations, each in a transaction of its own."""

import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from datetime import date
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Self

from tollhouse.ledger import (
    api_keys,
    audit,
    blocking,
    continuity,
    earnings,
    overdrafts,
    parking,
    registry,
    reports,
    settlement,
    spendable,
    statements,
)
from tollhouse.ledger.api_keys import ApiKey
from tollhouse.ledger.books import Books
from tollhouse.ledger.csv_text import csv_chunks
from tollhouse.ledger.database import Database
from tollhouse.ledger.events import Page
from tollhouse.ledger.money import check_credits
from tollhouse.ledger.names import manager_origin
from tollhouse.ledger.periods import Period
from tollhouse.ledger.schema import Kind
from tollhouse.ledger.statements import MAX_PAGE_LINES, Line, StatementPage
from tollhouse.ledger.transfers import Transfer, Transfers
from tollhouse.wire.balances import Copy, Update


@dataclass(frozen=True, slots=True)
class Settled:
    settled: int
    credits: int
    duplicates: int  # settled or parked before
    parked: list[settlement.Refused]
    incidents: list[continuity.Incident]


class Ledger:
    """A ledger in a SQLite file, or in PostgreSQL if `location` is such a URL.

    Any number of threads and processes may use one ledger at once. A transfer that is asked for
    again under the same `key` moves nothing, and returns the first one.
    """

    def __init__(
        self,
        location: str | os.PathLike[str],
        *,
        create: bool = True,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._database = Database(location, create=create, clock=clock)

    def close(self) -> None:
        self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Transfers

    @contextmanager
    def _transfer(self, key: str | None, note: str | None) -> Iterator[Transfers]:
        with self._database.write() as session:
            yield Transfers(session, key, note)

    def topup(
        self, account: str, credits: int, *, key: str | None = None, note: str | None = None
    ) -> Transfer:
        """Adds credit, opening the account if need be. It repays debts first."""
        with self._transfer(key, note) as transfer:
            return transfer.topup(account, credits)

    def refund(self, call_id: str, *, key: str | None = None, note: str | None = None) -> Transfer:
        """Returns a whole fee, at the owner's and the platform's expense. Once for each call."""
        with self._transfer(key, note) as transfer:
            return transfer.refund(call_id)

    def bill(
        self, account: str, credits: int, *, key: str | None = None, note: str | None = None
    ) -> Transfer:
        """Charges for compute: from earnings, then from credit, then as a debt."""
        with self._transfer(key, note) as transfer:
            return transfer.bill(account, credits)

    def reverse(
        self,
        transaction: int,
        *,
        expected: tuple[str, int] | None = None,
        key: str | None = None,
        note: str | None = None,
    ) -> Transfer:
        """Corrects a mistaken top-up or bill with a new transaction.

        `expected` is its account and credits. A restored ledger gives out its numbers again.
        """
        with self._transfer(key, note) as transfer:
            return transfer.reverse(transaction, expected)

    def invoice(
        self, account: str, credits: int, *, key: str | None = None, note: str | None = None
    ) -> Transfer:
        """Sets funded earnings aside for a cash-out. The transaction's number is the invoice's."""
        with self._transfer(key, note) as transfer:
            return transfer.invoice(account, credits)

    def pay_invoice(
        self, invoice: int, *, key: str | None = None, note: str | None = None
    ) -> Transfer:
        """Records that the money has been sent."""
        with self._transfer(key, note) as transfer:
            return transfer.close_invoice(invoice, Kind.PAID)

    def void_invoice(
        self, invoice: int, *, key: str | None = None, note: str | None = None
    ) -> Transfer:
        """Returns an unpaid invoice's credits to the owner's earnings."""
        with self._transfer(key, note) as transfer:
            return transfer.close_invoice(invoice, Kind.VOID)

    # Settings

    def set_overdraft(self, account: str, credits: int | None) -> None:
        """How far into debt managers let the account go. With None, it follows the default."""
        if credits is not None:
            check_credits(credits, least=0)
        with self._database.write() as session:
            books = Books(session)
            books.open_account(account).overdraft = credits
            books.save()

    def set_default_overdraft(self, credits: int) -> None:
        """The overdraft of every payer without their own, even of one who has no account."""
        check_credits(credits, least=0)
        with self._database.write() as session:
            overdrafts.set_default(session, credits)

    def register(
        self,
        app: str,
        *,
        owner: str,
        manager: str,
        issuer: str,
        replace: bool = False,
        same_accounts: bool = False,
    ) -> registry.Registration:
        """Lets `manager` bill the users of `issuer` for `app`.

        `same_accounts` says that this issuer's subjects are the same people as the first issuer's.
        """
        with self._database.write() as session:
            return registry.register(
                session,
                app,
                owner=owner,
                manager=manager,
                issuer=issuer,
                replace=replace,
                same_accounts=same_accounts,
            )

    # API keys

    def create_api_key(
        self,
        account: str,
        *,
        cap: int,
        apps: Sequence[str] | None = None,
        days: int = api_keys.DEFAULT_DAYS,
        name: str | None = None,
    ) -> tuple[ApiKey, str]:
        """The key and its secret, of which the ledger keeps only a hash."""
        with self._database.write() as session:
            return api_keys.create(session, account, cap=cap, apps=apps, days=days, name=name)

    def revoke_api_key(self, key_id: str, *, account: str | None) -> ApiKey:
        """Only a key of this account's, or with None, anybody's."""
        with self._database.write() as session:
            return api_keys.revoke(session, key_id, account)

    def api_keys(self, account: str) -> list[ApiKey]:
        """The live ones and the latest others, newest first."""
        with self._database.read() as session:
            return api_keys.listing(session, account)

    def live_api_keys(self) -> Iterator[ApiKey]:
        with self._database.read() as session:
            yield from api_keys.all_live(session)

    # Settling

    def settle(self, manager: str, page: Page) -> Settled:
        """Settles or parks every event, durably. Only then may the page be acknowledged."""
        manager = manager_origin(manager)
        if not page.events:
            with self._database.read() as session:
                if continuity.knows_epoch(session, manager, page.epoch):
                    return Settled(0, 0, 0, [], [])
        with self._database.write() as session:
            outcome = settlement.settle(session, manager, page.events)
            seen = continuity.settled_up_to(session, manager, page.epoch)
            parking.release_settled(session, manager, (f for f in outcome.settled if f.seq <= seen))
            parked = parking.park(session, manager, outcome.refused)
            incidents = continuity.follow(session, manager, page, outcome.settled, parked)
        settled = len(outcome.settled)
        duplicates = len(page.events) - settled - len(parked)
        return Settled(settled, outcome.credits, duplicates, parked, incidents)

    def retry(self, ids: Collection[int] | None = None) -> parking.Retried:
        """Tries parked events again: these, or all."""
        return parking.retry(self._database, ids)

    def dismiss(self, ids: Collection[int]) -> int:
        """Takes events that will never settle off the list. They are kept, and can be retried."""
        with self._database.write() as session:
            return parking.dismiss(session, ids)

    def blocklist(self, manager: str, *, above: int = 0) -> blocking.Blocklist:
        """The payers that `manager` must refuse, under a version higher than `above`."""
        return blocking.blocklist(self._database, manager_origin(manager), above)

    def last_blocklist(self, manager: str) -> blocking.Summary | None:
        with self._database.read() as session:
            return blocking.last_given_out(session, manager_origin(manager))

    def next_update(self, manager: str, copy: Copy) -> Update | None:
        """What `manager` must be sent next about balances, if anything."""
        with self._database.read() as session:
            return spendable.next_update(session, manager_origin(manager), copy)

    def overdrawn_count(self) -> int:
        with self._database.read() as session:
            return overdrafts.stored_count(session)

    # Reports. An iterator reads one snapshot as it goes, in bounded memory.

    def balance(self, account: str) -> reports.Balance:
        with self._database.read() as session:
            return reports.balance(session, account)

    def balances(self) -> reports.Balances:
        with self._database.read() as session:
            return reports.balances(session)

    def account_of(self, issuer: str, subject: str) -> str:
        """The name of the account that a token stands for."""
        with self._database.read() as session:
            return registry.account_of(session, issuer, subject)

    def summary(self, account: str) -> reports.Summary:
        """Unlike `balance`, it answers for a payer who has no account yet."""
        with self._database.read() as session:
            return reports.summary(session, account)

    def statement_page(
        self,
        account: str,
        *,
        since: date | None = None,
        until: date | None = None,
        limit: int = 100,
        cursor: str | None = None,
        newest_first: bool = False,
    ) -> StatementPage:
        """Each page shows the books as they were at the first."""
        period = Period.of(since, until)
        with self._database.read() as session:
            return statements.page(
                session, account, period, limit=limit, cursor=cursor, newest_first=newest_first
            )

    def statement(
        self,
        account: str,
        *,
        since: date | None = None,
        until: date | None = None,
        balances: bool = False,
    ) -> Iterator[Line]:
        """With `balances`, it begins with an `opening` line and ends with a `closing` one."""
        read = partial(self.statement_page, account, since=since, until=until, limit=MAX_PAGE_LINES)
        first = read()

        def lines(page: StatementPage) -> Iterator[Line]:
            yield from page.lines
            while page.next:
                page = read(cursor=page.next)
                yield from page.lines

        if not balances:
            return lines(first)
        opening = Line(None, None, "opening", 0, first.opening)
        return chain([opening], lines(first), [Line(None, None, "closing", 0, first.closing)])

    def statement_csv(
        self, account: str, *, since: date | None = None, until: date | None = None
    ) -> Iterator[str]:
        """In pieces, between which it holds no connection."""
        columns = [field.name for field in fields(Line)]
        lines = self.statement(account, since=since, until=until, balances=True)
        return csv_chunks(columns, map(attrgetter(*columns), lines))

    def spending(
        self, account: str, *, since: date | None = None, until: date | None = None
    ) -> list[earnings.Spending]:
        with self._database.read() as session:
            return earnings.spending(session, account, Period.of(since, until))

    def earnings(
        self,
        by: Sequence[str] = earnings.USUAL_GROUPINGS,
        *,
        owner: str | None = None,
        since: date | None = None,
        until: date | None = None,
    ) -> list[earnings.Earnings]:
        with self._database.read() as session:
            return earnings.earnings(session, by, owner, Period.of(since, until))

    def invoices(self, account: str | None = None) -> Iterator[reports.Invoice]:
        with self._database.read() as session:
            yield from reports.invoices(session, account)

    def apps(self, manager: str | None = None) -> list[registry.Registration]:
        with self._database.read() as session:
            return registry.in_force(session, manager and manager_origin(manager))

    def parked(self, *, everything: bool = False) -> Iterator[parking.Parked]:
        """With `everything`, also those since settled or dismissed."""
        with self._database.read() as session:
            yield from parking.listing(session, everything=everything)

    def parked_count(self) -> int:
        with self._database.read() as session:
            return parking.count(session)

    def incidents(self) -> Iterator[continuity.Incident]:
        with self._database.read() as session:
            yield from continuity.listing(session)

    def audit(self) -> audit.Audit:
        """Recomputes every balance. Check `.ok`."""
        with self._database.read() as session:
            return audit.audit(session)
