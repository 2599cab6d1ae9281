"""Asks one question for all the calls that have it in a turn of the loop."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from tollhouse.proxy.core.tasks import Tasks

Item = TypeVar("Item")
Result = TypeVar("Result")


class Together(Generic[Item, Result]):
    """`work` gives each item its result, or an error to raise. If it raises, all get that."""

    def __init__(self, work: Callable[[list[Item]], Awaitable[Sequence[Result | Exception]]]):
        self._work = work
        self._waiting: list[tuple[Item, asyncio.Future[Result]]] = []
        self._tasks = Tasks()
        self._loop = asyncio.get_running_loop()

    def ask(self, item: Item) -> asyncio.Future[Result]:
        """Cancelling the result withdraws the item only until this turn ends."""
        if not self._waiting:
            self._tasks.start(self._ask_all())
        answered: asyncio.Future[Result] = self._loop.create_future()
        self._waiting.append((item, answered))
        return answered

    async def _ask_all(self) -> None:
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
