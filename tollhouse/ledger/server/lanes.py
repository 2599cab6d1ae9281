"""Runs database work on threads, with callers taking turns."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakValueDictionary

from tollhouse.ledger.server.operations import Access, Operation

Result = TypeVar("Result")


class Lane:
    """Each caller has at most one job running or queued, so nobody waits behind a backlog."""

    def __init__(self, name: str, threads: int) -> None:
        self._threads = ThreadPoolExecutor(threads, f"ledger-{name}")
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def run(self, caller: str, job: Callable[[], Result]) -> Result:
        loop = asyncio.get_running_loop()
        turn = self._turns.setdefault(caller, asyncio.Lock())
        await turn.acquire()
        running = self._threads.submit(job)
        # A thread cannot be stopped, so hanging up must not earn its caller a second one.
        running.add_done_callback(lambda _: loop.call_soon_threadsafe(turn.release))
        return await asyncio.wrap_future(running)

    async def close(self) -> None:
        """Waits for the jobs that have started."""
        await asyncio.to_thread(self._threads.shutdown, cancel_futures=True)


class Lanes:
    """Apart, since a write may wait for the ledger's lock, and a payment must wait for no user."""

    def __init__(self) -> None:
        self._reads = Lane("reads", 4)
        self._writes = Lane("writes", 1)
        self._billing = Lane("billing", 2)

    def choose(self, operation: Operation) -> Lane:
        if operation.access is Access.BILLING:
            return self._billing
        return self._reads if operation.method == "GET" else self._writes

    async def close(self) -> None:
        await asyncio.gather(self._reads.close(), self._writes.close(), self._billing.close())
