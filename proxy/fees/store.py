"""The hub's side of fees: it lends slots and credit to workers, and stores what they record."""

import asyncio
import contextlib
import itertools
import time
import zlib
from collections import Counter
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from sqlite3 import Connection

from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.call_ids import worker_mark
from tollhouse.proxy.core.errors import awaiting_balances, billing_backlog
from tollhouse.proxy.core.link import PeerGone
from tollhouse.proxy.core.logs import log
from tollhouse.proxy.core.messages import Loanable, Records, Terms
from tollhouse.proxy.core.shares.queue import Item
from tollhouse.proxy.core.worker import Borrower
from tollhouse.proxy.fees import balances, ring, spent_ids
from tollhouse.proxy.fees.database import Batched, Database, Result, StoreError, Work, write_state
from tollhouse.proxy.fees.feed import Page, read_page
from tollhouse.proxy.fees.key_tables import KeyTables
from tollhouse.proxy.fees.loans import Lender
from tollhouse.proxy.fees.unsettled import Unsettled
from tollhouse.proxy.fees.upgrade import move_some_fees

_PATIENCE_SECONDS = 0.01  # busy workers hand in at the same moments, and can then share a sync
_RETRY_SECONDS = 0.5
_STEPS_BEFORE_A_RETRY = 32
_TIDY_EVERY_SECONDS = 30


class FeeStore:
    def __init__(self, path: Path, capacity: int, limits: Limits, issuer: str) -> None:
        self.credits_charged: Counter[str] = Counter()
        self.writable = True
        self.terms = Terms()
        self.issuer = issuer
        self._database = Database(path)
        self.tables = KeyTables(self._database, limits)
        self.spent_ids = spent_ids.SpentIds(self.tables.clock.now)
        self.unsettled = Unsettled(self._database)
        self._spendable = partial(balances.spendable, issuer=issuer, fees=self.unsettled)
        self._capacity = capacity
        self._limits = limits
        self._stored: Counter[str] = Counter()
        self._unstored: set[Records] = set()
        self._failed: list[Records] = []
        self._borrowers: dict[int, Borrower] = {}
        self.credit = Lender(Loanable.CREDIT, self._unspent_credit, self._borrowers)
        slots = Lender(Loanable.SLOTS, self._unused_slots, self._borrowers)
        self._lenders = {Loanable.CREDIT: self.credit, Loanable.SLOTS: slots}
        self._upkeep: asyncio.Task[None] | None = None

    async def open(self) -> None:
        try:
            await self._move_earlier_fees()
        except StoreError:
            await self._database.maintain(self._database.disk.spend_reserve)
            await self._move_earlier_fees()
        self._stored = await self._database.read(ring.backlog)
        key_seconds = self._limits.stored_answer_seconds
        await self._database.read(partial(self.tables.clock.restore, key_seconds=key_seconds))
        await self._database.read(self.spent_ids.restore)
        await self._database.read(self.tables.identify)
        self._upkeep = asyncio.create_task(self._keep_up())

    async def _move_earlier_fees(self) -> None:
        def move_some(connection: Connection) -> bool:
            with self._database.disk.growing(connection):
                return move_some_fees(connection)

        while await self._database.write(move_some):
            pass

    async def close(self) -> int:
        """Returns how many fees could not be stored."""
        if self._upkeep:
            self._upkeep.cancel()
        self._store_ids()
        with contextlib.suppress(StoreError):
            await self._database.read(ring.backlog)  # every earlier write has been tried by then
            await self._retry()
        await self._database.close()
        return self._unstored_slots().total()

    @property
    def backlog(self) -> Counter[str]:
        return self._stored + self._unstored_slots()

    def _unstored_slots(self) -> Counter[str]:
        return sum((Counter(records.slots()) for records in self._unstored), Counter())

    # Loans.

    def join(self, worker: int, borrower: Borrower) -> None:
        self._borrowers[worker] = borrower
        borrower.set_writable(self.writable)
        borrower.set_terms(self.terms)

    def leave(self, worker: int) -> None:
        self._borrowers.pop(worker, None)
        for lender in self._lenders.values():
            lender.write_off(worker)

    async def lend(
        self, worker: int, what: Loanable, name: str, need: int, recall: bool = True
    ) -> int:
        return await self._lenders[what].lend(worker, name, need, recall)

    def take_back(self, worker: int, what: Loanable, amounts: dict[str, int]) -> None:
        self._lenders[what].take_back(worker, amounts)

    async def _unused_slots(self, app: str) -> int:
        return self._capacity - self._stored[app] - self._unstored_slots()[app]

    async def _unspent_credit(self, payer: str) -> int:
        # The database's results arrive in its own order. So, with no other await after this one,
        # each fee that was handed in is in exactly one of the two amounts.
        stored = await self.read_together(self._spendable, payer)
        if stored is None:
            raise awaiting_balances()
        return stored - sum(records.credit.get(payer, 0) for records in self._unstored)

    async def set_terms(self, terms: Terms) -> None:
        """Once it returns, no credit is used that was lent before."""
        self.terms = terms
        for borrower in self._borrowers.values():
            borrower.set_terms(terms)
        await self.collect()  # fees for which nothing was held
        await self.credit.recall_all()

    # Writing.

    async def collect(self, call_id: str | None = None) -> None:
        """Has every worker, or that call's, hand in what it holds, so the next read sees it."""

        async def ask(borrower: Borrower) -> None:
            with contextlib.suppress(PeerGone):
                await borrower.hand_in()

        asked = [
            borrower
            for worker, borrower in self._borrowers.items()
            if call_id is None or call_id.startswith(worker_mark(worker))
        ]
        await asyncio.gather(*map(ask, asked))

    async def is_running(self, call_id: str) -> bool:
        for worker, borrower in list(self._borrowers.items()):
            with contextlib.suppress(PeerGone):
                if call_id.startswith(worker_mark(worker)) and await borrower.is_running(call_id):
                    return True
        return False

    def submit(self, worker: int, records: Records) -> None:
        self.take_back(worker, Loanable.SLOTS, records.slots())
        self.take_back(worker, Loanable.CREDIT, records.credit)
        self._unstored.add(records)
        records.spent_ids = self.spent_ids.take_unstored()
        self._store([records])

    def _store_ids(self) -> None:
        """Those that no fee has followed."""
        if ids := self.spent_ids.take_unstored():
            self._store([Records(spent_ids=ids)])

    def _store(self, handed_in: list[Records]) -> asyncio.Future[None]:
        def work(connection: Connection) -> None:
            for records in handed_in:
                spent_ids.store(connection, records.spent_ids)
                if records.endings or records.key_fees or records.packs:
                    self.tables.end(connection, records)
                for batch in records.fees:
                    self.unsettled.add(connection, batch)
                    ring.append(connection, batch)

        def done(written: asyncio.Future[None]) -> None:
            if error := written.exception():
                for records in handed_in:  # these were delivered, and must not keep the fees out
                    records.packs.clear()
                self._failed += handed_in
                self._set_writable(False, error)
                return
            for records in handed_in:
                self._unstored.discard(records)
                for batch in records.fees:
                    self.credits_charged[batch.app] += batch.credits

        written = self._change_ring(work, _PATIENCE_SECONDS)
        written.add_done_callback(done)
        return written

    def _change_ring(self, work: Work[Result], patience: float = 0) -> asyncio.Future[Result]:
        """Also notes the backlog, by a callback, so that counts apply in the order taken."""
        counted: list[Counter[str]] = []

        def counting(connection: Connection) -> Result:
            result = work(connection)
            counted.append(ring.backlog(connection))
            return result

        def done(written: asyncio.Future[Result]) -> None:
            if not written.exception():
                self._stored = counted[0]

        written = self._database.write(counting, patience)
        written.add_done_callback(done)
        return written

    def _set_writable(self, writable: bool, error: BaseException | None = None) -> None:
        if writable != self.writable:
            self.writable = writable
            log("fee_store_writable" if writable else "fee_store_unwritable", error=error)
            for borrower in self._borrowers.values():
                borrower.set_writable(writable)

    async def _retry(self) -> None:
        failed, self._failed = self._failed, []
        await asyncio.shield(self._store(failed))
        await self._database.write(lambda c: write_state(c, "last_recovery", time.time()))
        if not self._failed:
            self._set_writable(True)

    async def _keep_up(self) -> None:
        loop = asyncio.get_running_loop()
        next_tidying = 0.0
        while True:
            self._store_ids()
            with contextlib.suppress(StoreError):
                if not self.writable:
                    next_tidying = 0
                    await self._heal()
                elif loop.time() >= next_tidying:
                    wait = min(_TIDY_EVERY_SECONDS, self._limits.stored_answer_seconds)
                    next_tidying = loop.time() + wait
                    await self._database.maintain(self._database.disk.keep_reserve)
                    await self._tidy()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _heal(self) -> None:
        await self._database.maintain(self._database.disk.keep_reserve)
        if await self._database.read(self.tables.can_free_room):
            with contextlib.suppress(StoreError):
                await self._database.maintain(self._database.disk.spend_reserve)
                await self._tidy(_STEPS_BEFORE_A_RETRY)
        await self._retry()

    async def _tidy(self, despite_failure: int = 0) -> None:
        """While fees cannot be stored it takes only that many steps, so that they are retried."""
        # As of now, or under steady traffic it would never end.
        step = partial(self.tables.tidy_some, now=self.tables.clock.now())
        for taken in itertools.count():
            may_go_on = self.writable or taken < despite_failure
            if not (may_go_on and await self._database.write(step)):
                return

    async def read_together(self, work: Batched[Item, Result], item: Item) -> Result:
        return await self._or_refuse(self._database.read_together(work, item))

    async def write(self, work: Work[Result]) -> Result:
        return await self._or_refuse(self._database.write(work))

    async def read(self, work: Work[Result]) -> Result:
        return await self._or_refuse(self._database.read(work))

    async def _or_refuse(self, asked: asyncio.Future[Result]) -> Result:
        try:
            return await asked
        except StoreError as error:
            self._set_writable(False, error)
            raise billing_backlog() from None

    async def pull(self, ack: ring.Ack | None, after: int, limit: int) -> AsyncIterator[bytes]:
        """A page of the feed, as the pieces of its JSON."""
        await self.collect()
        if ack and (last := await self.read(lambda c: ring.acknowledged_up_to(c, ack))):
            await self._acknowledge(ack.epoch, last)
        return self._unpack(await self.read(partial(read_page, after=after, limit=limit)))

    async def _acknowledge(self, epoch: str, last: int) -> None:
        def drop_some(connection: Connection) -> bool:
            with self._database.disk.growing(connection):
                return self.unsettled.acknowledge_some(connection, epoch, last)

        if not self.writable:
            await self._or_refuse(self._database.maintain(self._database.disk.spend_reserve))
        while await self._or_refuse(asyncio.shield(self._change_ring(drop_some))):
            pass

    async def _unpack(self, page: Page) -> AsyncIterator[bytes]:
        try:
            for piece in page.pieces():
                yield piece
                await asyncio.sleep(0)
        except zlib.error:
            # If the database's thread meets it too, it sets the store aside.
            await self.read(lambda c: [*read_page(c, page.seqs.start - 1, len(page.seqs)).pieces()])
            raise
