"""A worker's side of fees: it holds slots in the ring, and hands in what it records."""

import asyncio
from collections import defaultdict

from tollhouse.proxy.core.errors import billing_backlog
from tollhouse.proxy.core.hub import FeeRing
from tollhouse.proxy.core.messages import Fee, FeeBatch, KeyEnding, Records

# A fee is handed in at once unless another just was. A sync for every call would cost more than
# the call, and a crash may lose the last 100 ms.
_REST_SECONDS = 0.02


class FeeRecorder:
    def __init__(self, worker: int, ring: FeeRing) -> None:
        self._worker = worker
        self._ring = ring
        self._loop = asyncio.get_running_loop()
        self._free: defaultdict[str, int] = defaultdict(int)
        self._writable = True
        self._fees: defaultdict[str, list[Fee]] = defaultdict(list)
        self._records = Records()
        self._scheduled: asyncio.Handle | None = None
        self._rest_until = 0.0

    async def reserve(self, app: str) -> None:
        """Takes a slot, which `record` uses or `release` gives back."""
        while self._writable and not self._free[app]:
            if not await self._ring.lend(self._worker, app) and not self._free[app]:
                raise billing_backlog()
        if not self._writable:
            raise billing_backlog()
        self._free[app] -= 1

    def release(self, app: str) -> None:
        self._free[app] += 1

    def record(self, fee: Fee) -> None:
        self._fees[fee.app].append(fee)
        if not self._scheduled:
            self._schedule()

    def end_key(self, ending: KeyEnding) -> None:
        self._records.endings.append(ending)
        self._schedule()

    def keep_receipt(self, name: bytes, receipt: bytes) -> None:
        self._records.receipts.append((name, receipt))
        self._schedule()

    def _schedule(self) -> None:
        if not self._scheduled:
            self._scheduled = self._loop.call_at(self._rest_until, self._submit)

    def _submit(self) -> None:
        if not self._scheduled:
            return
        self._scheduled.cancel()
        self._scheduled = None
        self._rest_until = self._loop.time() + _REST_SECONDS
        records, self._records = self._records, Records()
        records.fees = [FeeBatch.of(fees) for fees in self._fees.values()]
        self._fees.clear()
        self._ring.submit(self._worker, records)

    # Called by the hub.

    def grant(self, app: str, slots: int) -> None:
        self._free[app] += slots

    def set_writable(self, writable: bool) -> None:
        self._writable = writable

    async def hand_in(self, return_slots_of: str | None) -> None:
        await asyncio.sleep(0)  # a call whose last bytes have just left records on its next turn
        self._submit()
        if return_slots_of and (slots := self._free.pop(return_slots_of, 0)):
            self._ring.take_back(self._worker, return_slots_of, slots)
