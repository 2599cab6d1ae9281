"""Background tasks, and cancellation that leaves nothing half done."""

import asyncio
from collections.abc import Awaitable, Coroutine, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


async def finish(work: Awaitable[T]) -> T:
    """Runs `work` to its end. A cancellation that arrives meanwhile takes effect afterwards."""
    task = asyncio.ensure_future(work)
    cancellation = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation:
        raise cancellation from task.exception()
    return task.result()


async def cancel(tasks: Iterable[asyncio.Task[Any] | None]) -> None:
    """Returns once they have all cleaned up."""
    cancelled = [task for task in tasks if task and task.cancel()]
    if cancelled:
        await asyncio.wait(cancelled)


class Tasks(set[asyncio.Task[Any]]):
    """Holds tasks until they end, since the event loop keeps only weak references to them."""

    def start(self, work: Coroutine[Any, Any, object]) -> None:
        task = asyncio.create_task(work)
        self.add(task)
        task.add_done_callback(self.discard)
