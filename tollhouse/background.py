"""Runs an asynchronous server beside code that blocks."""

import asyncio
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, contextmanager


@contextmanager
def in_background(server: AbstractAsyncContextManager[object]) -> Iterator[threading.Event]:
    """Gives an event that is set when the server stops. If it failed, leaving raises why."""
    started, stop = threading.Event(), threading.Event()

    async def serve() -> None:
        try:
            async with server:
                started.set()
                await asyncio.to_thread(stop.wait)
        finally:
            stop.set()
            started.set()

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(asyncio.run, serve())
        try:
            started.wait()
            if not stop.is_set():
                yield stop
        finally:
            stop.set()
            running.result()
