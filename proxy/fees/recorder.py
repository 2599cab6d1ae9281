"""A worker's side of fees: it holds slots in the ring, and hands in what it records."""

import asyncio
from collections import defaultdict

from tollhouse.proxy.fees.keys import KeyEnding
from tollhouse.proxy.fees.ring import Fee, FeeBatch
from tollhouse.proxy.fees.store import Batch, FeeStore, billing_backlog

# A fee is handed in at once unless another just was. A sync for every call would cost more than
# the call, and a crash may lose the last 100 ms.
_REST_SECONDS = 0.02


class FeeRecorder:
    def __init__(self, worker: int, store: FeeStore) -> None:
        self._worker = worker
        self._store = store
        self._loop = asyncio.get_running_loop()
        self._free: defaultdict[str, int] = defaultdict(int)
        self._writable = True
        self._fees: defaultdict[str, list[Fee]] = defaultdict(list)
        self._batch = Batch()
        self._scheduled: asyncio.Handle | None = None
        self._rest_until = 0.0

    async def reserve(self, app: str) -> None:
        """Takes a slot, which `record` uses or `release` gives back."""
        while self._writable and not self._free[app]:
            if not await self._store.lend(self._worker, app) and not self._free[app]:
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
        self._batch.endings.append(ending)
        self._schedule()

    def keep_receipt(self, name: bytes, receipt: bytes) -> None:
        self._batch.receipts.append((name, receipt))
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
        batch, self._batch = self._batch, Batch()
        batch.takings = [FeeBatch.of(fees) for fees in self._fees.values()]
        self._fees.clear()
        self._store.submit(self._worker, batch)

    # Called by the store.

    def grant(self, app: str, slots: int) -> None:
        self._free[app] += slots

    def set_writable(self, writable: bool) -> None:
        self._writable = writable

    async def hand_in(self, return_slots_of: str | None = None) -> None:
        await asyncio.sleep(0)  # a call whose last bytes have just left records on its next turn
        self._submit()
        if return_slots_of and (slots := self._free.pop(return_slots_of, 0)):
            self._store.take_back(self._worker, return_slots_of, slots)
