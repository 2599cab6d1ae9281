"""One timer for all connections: arming and cancelling a timer for each call costs too much."""

import asyncio
from typing import Final, Protocol

NEVER: Final = float("inf")


class Watched(Protocol):
    def check_deadline(self, now: float) -> None: ...


class Deadlines:
    def __init__(self, shortest_limit: float) -> None:
        self._loop = asyncio.get_running_loop()
        self._interval = min(0.5, shortest_limit / 4)
        self._watched: set[Watched] = set()
        self._timer: asyncio.TimerHandle | None = None

    def watch(self, watched: Watched) -> None:
        self._watched.add(watched)
        if self._timer is None:
            self._timer = self._loop.call_later(self._interval, self._sweep)

    def forget(self, watched: Watched) -> None:
        self._watched.discard(watched)

    def _sweep(self) -> None:
        self._timer = self._loop.call_later(self._interval, self._sweep) if self._watched else None
        now = self._loop.time()
        for watched in list(self._watched):
            watched.check_deadline(now)
