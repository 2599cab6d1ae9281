"""Shares the VM's evidence, about one quote a second on hardware, among all connections.

One thread quotes. A key's deterministic quote and the self-check's go first, since they are rare.
After that, batches and single challenges take turns, and within each kind clients take turns.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from tollhouse.attestation import binding
from tollhouse.attestation.errors import ProviderError
from tollhouse.attestation.providers import Provider
from tollhouse.proxy.core.errors import Refusal, retry_after
from tollhouse.proxy.core.logs import log, log_bug
from tollhouse.proxy.core.messages import Quoted
from tollhouse.proxy.core.shares.queue import FairQueue

DEADLINE_SECONDS = 8.0  # the stock SDKs give up after 10 and do not retry
BACKLOG_SECONDS = 6.0  # a challenge that would wait longer is refused at once
MOST_CHALLENGES = 1024
BATCH_SIZE = 4096
MOST_BATCHED = 3 * BATCH_SIZE
DETERMINISTIC_SECONDS = 23 * 3600  # SDKs accept one for 24 hours
MOST_DETERMINISTIC = 1024
COLLATERAL_SECONDS = 60

T = TypeVar("T")


@dataclass(eq=False, slots=True)
class _Waiter:
    value: bytes
    result: asyncio.Future[Quoted | Refusal]

    def settle(self, outcome: Quoted | Refusal) -> None:
        if not self.result.done():
            self.result.set_result(outcome)


def _busy() -> Refusal:
    return Refusal(503, "quotes_busy", "no quote available: retry shortly", retry_after(2))


def _enqueue(queue: FairQueue[_Waiter], client: str, waiter: _Waiter, capacity: int) -> None:
    owner = "", client
    waiter.result.add_done_callback(lambda _: queue.remove(owner, waiter))
    if lost := queue.add(owner, waiter, capacity):
        lost.settle(_busy())


def _take(queue: FairQueue[_Waiter], most: int) -> list[_Waiter]:
    taken: list[_Waiter] = []
    while queue and len(taken) < most:
        if not (waiter := queue.pop()).result.done():  # no quote is spent on a caller who has left
            taken.append(waiter)
    return taken


class Quotes:
    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self._thread = ThreadPoolExecutor(1, "quotes")
        self._keys: deque[_Waiter] = deque()
        self._own: deque[_Waiter] = deque(maxlen=1)
        self._batched = FairQueue[_Waiter]("quotes")
        self._challenges = FairQueue[_Waiter]("quotes")
        self._deterministic: dict[bytes, tuple[float, asyncio.Future[Quoted | Refusal]]] = {}
        self._collateral: asyncio.Task[bytes | Refusal] | None = None
        self._collateral_until = 0.0
        self._quote_seconds = 0.001 if provider.simulated else 1.0  # a running estimate
        self._batching = False  # whether batches are taking every other turn
        self._pump: asyncio.Task[None] | None = None
        # Why the latest try failed. These are for the operator; callers are not told.
        self.quote_fault = ""
        self.collateral_fault = ""

    async def challenge(self, report_data: bytes, client: str) -> Quoted:
        turn_seconds = self._quote_seconds * (2 if self._batching else 1)
        capacity = min(MOST_CHALLENGES, max(1, int(BACKLOG_SECONDS / turn_seconds)))
        waiter = self._waiter(report_data)
        _enqueue(self._challenges, client, waiter, capacity)
        return await _outcome(waiter.result)

    async def batched(self, value: bytes, client: str) -> Quoted:
        waiter = self._waiter(value)
        _enqueue(self._batched, client, waiter, MOST_BATCHED)
        return await _outcome(waiter.result)

    async def deterministic(self, spki_hash: bytes, client: str) -> Quoted:
        """Needs no share of a queue: only the manager's own keys can be asked for."""
        expiry, result = self._deterministic.get(spki_hash, (0.0, None))
        failed = result is not None and result.done() and isinstance(result.result(), Refusal)
        # If the clock has been set back, the quote is dated in the future.
        current = 0 <= expiry - time.time() <= DETERMINISTIC_SECONDS
        if result is None or failed or not current:
            waiter = self._waiter(spki_hash)
            self._keys.append(waiter)
            result = waiter.result
            self._deterministic[spki_hash] = (time.time() + DETERMINISTIC_SECONDS, result)
            if len(self._deterministic) > MOST_DETERMINISTIC:
                del self._deterministic[next(iter(self._deterministic))]
        return await _outcome(asyncio.shield(result))

    async def own(self, report_data: bytes) -> Quoted:
        """For the self-check, which a flood of callers must not fail."""
        waiter = self._waiter(report_data)
        self._own.append(waiter)
        return await _outcome(waiter.result)

    async def collateral(self) -> bytes:
        task = self._collateral
        if task is None or (task.done() and time.monotonic() > self._collateral_until):
            task = self._collateral = asyncio.create_task(self._read_collateral())
        return await _outcome(asyncio.shield(task))

    def close(self) -> None:
        if self._pump:
            self._pump.cancel()
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _read_collateral(self) -> bytes | Refusal:
        try:
            document = await asyncio.to_thread(self._provider.collateral)
        except ProviderError as error:
            log("collateral_failed", reason=str(error))
            self.collateral_fault = str(error)
            self._collateral_until = time.monotonic() + 5
            return Refusal(503, "no_collateral", "no collateral available", retry_after(5))
        self.collateral_fault = ""
        self._collateral_until = time.monotonic() + COLLATERAL_SECONDS
        return document

    def _waiter(self, value: bytes) -> _Waiter:
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._serve())
        return _Waiter(value, asyncio.get_running_loop().create_future())

    async def _serve(self) -> None:
        while self._own or self._keys or self._batched or self._challenges:
            if self._own:
                own = self._own.pop()
                own.settle(await self._quote(own.value))
            if self._keys:
                key = self._keys.popleft()
                minute = binding.quote_time(time.time())
                key.settle(await self._quote(binding.deterministic_data(key.value, minute), minute))
            batch = _take(self._batched, BATCH_SIZE)
            self._batching = bool(batch)
            if batch:
                await self._serve_batch(batch)
            for waiter in _take(self._challenges, 1):
                waiter.settle(await self._quote(waiter.value))
        self._batching = False

    async def _serve_batch(self, batch: list[_Waiter]) -> None:
        report_data, proofs = binding.batch_data([waiter.value for waiter in batch])
        shared = await self._quote(report_data)
        for waiter, proof in zip(batch, proofs, strict=True):
            if isinstance(shared, Refusal):
                waiter.settle(shared)
            else:
                waiter.settle(Quoted(shared.tee, shared.quote, shared.time, proof))

    async def _quote(self, report_data: bytes, minute: str = "") -> Quoted | Refusal:
        loop = asyncio.get_running_loop()
        try:
            quote, seconds = await loop.run_in_executor(self._thread, self._timed, report_data)
        except Exception as error:  # whatever it is, the waiters must hear of it
            if isinstance(error, ProviderError):
                log("quote_failed", reason=str(error))
            else:
                log_bug(error)
            self.quote_fault = str(error)
            return Refusal(503, "no_quote", "no quote available", retry_after(5))
        self.quote_fault = ""
        self._quote_seconds = (self._quote_seconds + seconds) / 2
        return Quoted(self._provider.tee, quote, minute or binding.quote_time(time.time()))

    def _timed(self, report_data: bytes) -> tuple[bytes, float]:
        started = time.monotonic()
        return self._provider.quote(report_data), time.monotonic() - started


async def _outcome(result: Awaitable[T | Refusal]) -> T:
    try:
        async with asyncio.timeout(DEADLINE_SECONDS):
            outcome = await result
    except TimeoutError:
        raise _busy() from None
    if isinstance(outcome, Refusal):
        # Many callers share one outcome; each raises its own, or the traceback would grow.
        raise Refusal(outcome.status, outcome.code, outcome.message, outcome.headers)
    return outcome
