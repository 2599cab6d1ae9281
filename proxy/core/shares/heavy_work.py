"""Shares of the event loop, for work on a large message that cannot be done in pieces."""

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar

from tollhouse.proxy.core.shares.queue import FairQueue
from tollhouse.proxy.core.shares.usage import Owner
from tollhouse.wire.sizes import KIB

# A weight is in bytes of plain text. These stand for about 0.2 ms and 4 ms of work.
_LIGHT = 32 * KIB
_MIDDLING = 512 * KIB
_MARK_WEIGHT = 64  # of each byte that may begin a value, which must then be built

Result = TypeVar("Result")


def json_weight(text: bytes) -> int:
    """What reading it may cost. Marks inside strings count too: telling them apart is the work."""
    if len(text) > _MIDDLING:
        return len(text)
    return len(text) + _MARK_WEIGHT * (len(text) - len(text.translate(None, b"{[,:")))


class HeavyWork:
    """Middling work has a lane of its own, so that it never waits out the rests of the heaviest."""

    def __init__(self) -> None:
        self._middling = _Lane()
        self._heaviest = _Lane()

    async def run(self, owner: Owner, weight: int, work: Callable[[], Result]) -> Result:
        if weight <= _LIGHT:
            return work()
        return await (self._middling if weight <= _MIDDLING else self._heaviest).run(owner, work)


class _Lane:
    """One piece runs at a time, and other calls then have the loop for as long as it took."""

    def __init__(self) -> None:
        # A turn stays at the head until its rest is over, so an app that comes meanwhile is next.
        self._turns = FairQueue[asyncio.Future[None]]("heavy_work")

    async def run(self, owner: Owner, work: Callable[[], Result]) -> Result:
        loop = asyncio.get_running_loop()
        turn = loop.create_future()
        self._turns.add(owner, turn, float("inf"))  # what waits is bounded as buffered memory
        if len(self._turns) == 1:
            turn.set_result(None)
        began = None
        try:
            await turn
            began = time.perf_counter()
            return work()
        finally:
            if turn.cancelled():
                self._turns.remove(owner, turn)
            else:
                loop.call_later(time.perf_counter() - began if began else 0, self._next)

    def _next(self) -> None:
        self._turns.pop()
        while self._turns and self._turns.peek().cancelled():
            self._turns.pop()
        if self._turns:
            self._turns.peek().set_result(None)
