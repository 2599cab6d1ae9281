"""An event loop in a thread of its own, on which blocking code runs an asynchronous client."""

import asyncio
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Self, TypeVar

import uvloop

from tollhouse.client.errors import BadRequest, ConnectionFailed

T = TypeVar("T")


class LoopThread:
    def __init__(self, close: Callable[[], Awaitable[None]]) -> None:
        self._close = close
        self._loop = uvloop.new_event_loop()
        self._stopping = asyncio.Event()
        self._stopped = False
        self._lock = threading.RLock()  # the collector may call `clean_up` at any point
        self._thread = threading.Thread(target=self._main, name="tollhouse-client", daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        with self._lock:
            if self._stopped or not self._thread.is_alive():
                work.close()
                raise ConnectionFailed("the client is closed, or was made before a fork")
            if threading.current_thread() is self._thread:
                work.close()
                raise BadRequest("a token callback cannot use the client that called it")
            result = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return result.result()
        except BaseException:  # such as Ctrl-C, after which the call must not go on unseen
            result.cancel()
            raise

    def clean_up(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """As `run`, but safe in a dropped generator's `finally`, which runs on any thread."""
        if self._stopped:
            return
        if threading.current_thread() is self._thread:
            asyncio.run_coroutine_threadsafe(work(), self._loop)
        else:
            self.run(work())

    def stop(self) -> None:
        with self._lock:
            if not self._stopped and self._thread.is_alive():
                self._loop.call_soon_threadsafe(self._stopping.set)
            self._stopped = True

    def join(self) -> None:
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _main(self) -> None:
        self._loop.run_until_complete(self._serve())
        self._loop.close()

    async def _serve(self) -> None:
        await self._stopping.wait()
        await self._close()
        # Calls in other threads now fail, each with the error that says whether it was sent.
        if calls := asyncio.all_tasks() - {asyncio.current_task()}:
            _, waiting = await asyncio.wait(calls, timeout=1)
            for call in waiting:
                call.cancel()
            await asyncio.gather(*waiting, return_exceptions=True)


class Blocking:
    """Has a LoopThread until it is closed or dropped."""

    def _start(self, close: Callable[[], Awaitable[None]]) -> None:
        self._thread = LoopThread(close)
        self._stop = weakref.finalize(self, self._thread.stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._stop()
        self._thread.join()
