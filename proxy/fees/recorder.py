"""A worker's side of fees: it holds slots and payers' credit, and hands in what it records."""

import asyncio
from collections import defaultdict

from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.errors import billing_backlog
from tollhouse.proxy.core.holds import Holds
from tollhouse.proxy.core.hub import FeeRing
from tollhouse.proxy.core.messages import (
    Fee,
    KeyEnding,
    KeyFee,
    KeyName,
    Loanable,
    Records,
    Terms,
)
from tollhouse.proxy.fees.batches import batch_of
from tollhouse.proxy.fees.keys import answer_of
from tollhouse.proxy.fees.loans import Borrowed
from tollhouse.proxy.fees.packs import Packer, near_its_call

# A fee is handed in at once unless another just was, since a sync would cost more than its call.
# This and five syncs are the 100 ms that a crash may lose: an earlier commit's, a checkpoint's
# three, and the fee's own.
REST_SECONDS = 0.02


def end_of_rest(now: float) -> float:
    """The same moment in every worker. A timer may have fired a millisecond early."""
    return ((now + 0.002) // REST_SECONDS + 1) * REST_SECONDS


class FeeRecorder:
    def __init__(self, worker: int, ring: FeeRing, limits: Limits) -> None:
        most_loans = limits.cached_tokens
        self.terms = Terms()
        self.credit = Borrowed(Loanable.CREDIT, worker, ring, most_loans)
        self._slots = Borrowed(Loanable.SLOTS, worker, ring, most_loans)
        self._borrowed = {Loanable.CREDIT: self.credit, Loanable.SLOTS: self._slots}
        self.worker = worker
        self.keyed_calls: set[str] = set()  # the ids of those that may yet record a fee
        self._ring = ring
        self._loop = asyncio.get_running_loop()
        self._writable = True
        self._fees: defaultdict[str, list[Fee]] = defaultdict(list)
        self._key_fees: dict[bytes, list[KeyFee]] = {}  # by row
        self._packer = Packer(limits.stored_bytes)
        self._records = Records()
        self._scheduled: asyncio.Handle | None = None
        self._rest_until = 0.0

    def take_slot(self, app: str) -> bool:
        """Whether one was at hand. `record` uses it, or `release` gives it back."""
        return self._writable and self._slots.take(app, 1)

    async def reserve(self, app: str, recall: bool = True) -> None:
        """Takes a slot, from the hub if need be and, with `recall`, from other workers."""
        if self.take_slot(app):
            return
        if not self._writable or await self._slots.borrow_and_take(app, 1, recall):
            raise billing_backlog()

    def release(self, app: str, holds: Holds = ()) -> None:
        """Gives back a slot, and the credit that was held with it."""
        self._slots.release(app, 1)
        for name, held in holds:
            self.credit.release(name, held)

    def record(self, fee: Fee, holds: Holds = ()) -> None:
        self._fees[fee.app].append(fee)
        spent, credits = self._records.credit, fee.credits
        for name, held in holds:
            spent[name] = spent.get(name, 0) + credits
            if held > credits:
                self.credit.release(name, held - credits)
        if not self._scheduled:
            self._schedule()

    def took_key(self, key: KeyName) -> None:
        """The calls that held its row before can no longer have their fees noted there."""
        self._key_fees.pop(key.row, None)

    def end_key(self, ending: KeyEnding) -> None:
        claim = ending.claim
        if ending.answer:
            name, content = answer_of(ending)
            self._packer.add(claim.app, claim.payer, name, content)
        if ending.credits:
            row = claim.key.row
            self._key_fees.setdefault(row, []).append((row, claim.call_id, ending.credits))
        if ending.freed or ending.late_request:
            self._records.endings.append(KeyEnding(claim, ending.freed, ending.late_request))
        self._schedule()

    def keep_receipt(self, fee: Fee, name: bytes, content: bytes) -> None:
        self._packer.add(fee.app, fee.caller_sub, near_its_call(name, fee.call_id), content)
        self._schedule()

    def _schedule(self) -> None:
        if not self._scheduled:
            self._scheduled = self._loop.call_at(self._rest_until, self._submit)

    def _submit(self) -> None:
        if not self._scheduled:
            return
        self._scheduled.cancel()
        self._scheduled = None
        self._rest_until = end_of_rest(self._loop.time())
        records, self._records = self._records, Records()
        records.fees = [batch_of(fees) for fees in self._fees.values()]
        records.key_fees = [each for of_row in self._key_fees.values() for each in of_row]
        records.packs = self._packer.take()
        self._fees.clear()
        self._key_fees.clear()
        self._ring.submit(self.worker, records)

    # Called by the hub.

    def grant(self, what: Loanable, name: str, amount: int) -> None:
        self._borrowed[what].grant(name, amount)

    async def give_back(self, what: Loanable, names: list[str] | None) -> None:
        await asyncio.sleep(0)  # a call that has just been granted, or ended, acts on its next turn
        self._borrowed[what].give_back(names)

    def set_terms(self, terms: Terms) -> None:
        self.terms = terms

    def set_writable(self, writable: bool) -> None:
        self._writable = writable

    async def hand_in(self) -> None:
        await asyncio.sleep(0)  # a call whose last bytes have just left records on its next turn
        self._submit()

    async def is_running(self, call_id: str) -> bool:
        await self.hand_in()
        return call_id in self.keyed_calls
