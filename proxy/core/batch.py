"""Takes the same step for many calls in a row.

The code of a whole call does not fit the processor's caches, but that of one step does. And a
process on another core, such as the app or a gateway, is woken once and not for each write.
"""

import asyncio
from collections.abc import Callable
from time import perf_counter
from typing import Generic, TypeVarTuple

from tollhouse.proxy.core.logs import log_bug

_MOST_WAIT_SECONDS = 0.002

Arguments = TypeVarTuple("Arguments")


class Batch(Generic[*Arguments]):
    def __init__(self, step: Callable[[*Arguments], None], patience: int = 0) -> None:
        """Under load it waits `patience` more turns of the loop to grow, unless they are slow."""
        self.items: list[tuple[*Arguments]] = []
        self._step = step
        self._patience = patience
        self._turns = 0
        self._loop = asyncio.get_running_loop()

    def add(self, *item: *Arguments) -> None:
        if not self.items:
            self._loop.call_soon(self._run, self._turns, perf_counter() + _MOST_WAIT_SECONDS)
        self.items.append(item)

    def _run(self, turns: int, until: float) -> None:
        if turns and perf_counter() < until:
            self._loop.call_soon(self._run, turns - 1, until)
            return
        items, self.items = self.items, []
        self._turns = self._patience if len(items) > 1 else 0
        step = self._step
        for item in items:
            try:
                step(*item)
            except Exception as error:  # the other calls must not wait for their deadlines
                log_bug(error)
