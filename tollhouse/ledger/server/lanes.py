"""Runs database work on threads, with callers taking turns."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from tollhouse.ledger.server.operations import Access, Csv, Operation

Result = TypeVar("Result")

# A payment that takes longer is waiting for the database, and not for the interpreter.
GIVE_WAY_SECONDS = 0.1


class Lane:
    """Each caller has at most one job running or queued, so nobody waits behind a backlog."""

    def __init__(self, name: str, threads: int, *, gives_way_to: "Lane | None" = None) -> None:
        self._threads = ThreadPoolExecutor(threads, f"ledger-{name}")
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._unfinished: set[Future[Any]] = set()
        self._ahead = gives_way_to._unfinished if gives_way_to else set()

    async def run(self, caller: str, job: Callable[[], Result]) -> Result:
        loop = asyncio.get_running_loop()
        turn = self._turns.setdefault(caller, asyncio.Lock())
        await turn.acquire()
        running = self._threads.submit(self._in_turn, job)
        self._unfinished.add(running)
        running.add_done_callback(self._unfinished.discard)
        # A thread cannot be stopped, so hanging up must not earn its caller a second one.
        running.add_done_callback(lambda _: loop.call_soon_threadsafe(turn.release))
        return await asyncio.wrap_future(running)

    def _in_turn(self, job: Callable[[], Result]) -> Result:
        """Threads share one interpreter, so a busy one slows each step of another."""
        wait(self._ahead.copy(), GIVE_WAY_SECONDS)
        return job()

    async def close(self) -> None:
        """Waits for the jobs that have started."""
        await asyncio.to_thread(self._threads.shutdown, cancel_futures=True)


class Lanes:
    """Apart, since a write may wait for the ledger's lock, and a payment must wait for no user."""

    def __init__(self) -> None:
        self._billing = Lane("billing", 2)
        self._writes = Lane("writes", 1)
        self._reads = Lane("reads", 4, gives_way_to=self._billing)
        # Writing CSV is the interpreter's work, which more threads would not speed up.
        self._downloads = Lane("downloads", 1, gives_way_to=self._billing)

    def choose(self, operation: Operation) -> Lane:
        if operation.access is Access.BILLING:
            return self._billing
        if operation.gives == Csv:
            return self._downloads
        return self._reads if operation.method == "GET" else self._writes

    async def close(self) -> None:
        lanes = self._billing, self._writes, self._reads, self._downloads
        await asyncio.gather(*(each.close() for each in lanes))
