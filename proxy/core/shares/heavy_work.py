"""Shares of the event loop, for work on a large message that cannot be done in pieces."""

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar

from tollhouse.proxy.core.shares.queue import FairQueue
from tollhouse.proxy.core.shares.usage import Owner
from tollhouse.wire.sizes import KIB

_LIGHT_BYTES = 128 * KIB

Result = TypeVar("Result")


class HeavyWork:
    """One piece runs at a time, and other calls then have the loop for as long as it took."""

    def __init__(self) -> None:
        self._waiting = FairQueue[asyncio.Future[None]]("heavy_work")
        self._taken = False

    async def run(self, owner: Owner, size: int, work: Callable[[], Result]) -> Result:
        if size <= _LIGHT_BYTES:
            return work()
        loop = asyncio.get_running_loop()
        turn = loop.create_future()
        self._waiting.add(owner, turn, float("inf"))  # what waits is bounded as buffered memory
        if not self._taken:
            self._next()
        began = None
        try:
            await turn
            began = time.perf_counter()
            return work()
        finally:
            if turn.cancelled():
                self._waiting.remove(owner, turn)
            else:
                loop.call_later(time.perf_counter() - began if began else 0, self._next)

    def _next(self) -> None:
        self._taken = False
        while self._waiting and not self._taken:
            if not (turn := self._waiting.pop()).done():
                self._taken = True
                turn.set_result(None)
