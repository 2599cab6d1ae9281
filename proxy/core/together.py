"""Asks one question for all the calls that have it in a turn of the loop."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from tollhouse.proxy.core.tasks import Tasks

Item = TypeVar("Item")
Result = TypeVar("Result")


class Together(Generic[Item, Result]):
    """`work` gives each item its result, or an error to raise. If it raises, all get that.

    It is begun at most once in `gap_seconds`, and items gather meanwhile.
    """

    def __init__(
        self,
        work: Callable[[list[Item]], Awaitable[Sequence[Result | Exception]]],
        gap_seconds: float = 0,
    ) -> None:
        self._work = work
        self._gap_seconds = gap_seconds
        self._next_at = 0.0
        self._waiting: list[tuple[Item, asyncio.Future[Result]]] = []
        self._tasks = Tasks()
        self._loop = asyncio.get_running_loop()

    def ask(self, item: Item) -> asyncio.Future[Result]:
        """Cancelling the result withdraws the item only until it is asked."""
        if not self._waiting:
            self._tasks.start(self._ask_all())
        answered: asyncio.Future[Result] = self._loop.create_future()
        self._waiting.append((item, answered))
        return answered

    async def _ask_all(self) -> None:
        if self._gap_seconds:
            await asyncio.sleep(self._next_at - self._loop.time())
            self._next_at = self._loop.time() + self._gap_seconds
        asked = [each for each in self._waiting if not each[1].done()]
        self._waiting = []
        results: Sequence[Result | Exception]
        try:
            results = await self._work([item for item, _ in asked])
        except Exception as error:
            results = [error] * len(asked)
        for (_, answered), result in zip(asked, results, strict=True):
            if answered.done():
                continue
            if isinstance(result, Exception):
                answered.set_exception(result)
            else:
                answered.set_result(result)
