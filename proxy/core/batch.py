"""Takes the same step for many calls in a row, once each turn of the event loop.

The code of a whole call does not fit the processor's caches, but that of one step does. And a
process on another core, such as the app or a gateway, is woken once and not for each write.
"""

import asyncio
from collections.abc import Callable
from typing import Generic, TypeVar

from tollhouse.proxy.core.logs import log_bug

Item = TypeVar("Item")


class Batch(Generic[Item]):
    def __init__(self, step: Callable[[Item], None]) -> None:
        self._step = step
        self._loop = asyncio.get_running_loop()
        self._items: list[Item] = []

    def add(self, item: Item) -> None:
        if not self._items:
            self._loop.call_soon(self._run)
        self._items.append(item)

    def _run(self) -> None:
        items, self._items = self._items, []
        step = self._step
        for item in items:
            try:
                step(item)
            except Exception as error:  # the other calls must not wait for their deadlines
                log_bug(error)
