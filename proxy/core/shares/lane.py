"""Shares of the time of something that small calls need too, such as the event loop or the disk."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from tollhouse.proxy.core.shares.queue import FairQueue
from tollhouse.proxy.core.shares.usage import Owner


class Lane:
    """One piece runs at a time, and then none for as long as it took."""

    def __init__(self) -> None:
        # A turn stays at the head until its rest is over, so an app that comes meanwhile is next.
        self._turns = FairQueue[asyncio.Future[None]]("lane")

    @contextlib.asynccontextmanager
    async def turn(self, owner: Owner) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        turn = loop.create_future()
        self._turns.add(owner, turn, float("inf"))  # what waits is bounded as buffered memory
        if len(self._turns) == 1:
            turn.set_result(None)
        began = None
        try:
            await turn
            began = time.perf_counter()
            yield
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
