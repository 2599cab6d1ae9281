"""The blocking clients: an asynchronous one, on an event loop in a thread of its own."""

import asyncio
import threading
import weakref
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self, TypeVar, Unpack

import uvloop

from tollhouse.client.asynchronous import AsyncClient
from tollhouse.client.attestation import Attestation
from tollhouse.client.base import BaseClient
from tollhouse.client.errors import BadRequest, ConnectionFailed
from tollhouse.client.messages import Params
from tollhouse.client.options import CallOptions, RequestOptions, SealedSettings, Settings
from tollhouse.client.responses import Head, Response
from tollhouse.client.sealed import AsyncSealedClient
from tollhouse.client.streams import MAX_BYTES, AsyncStream
from tollhouse.manifest.model import Tool

T = TypeVar("T")


class _LoopThread:
    def __init__(self, client: BaseClient) -> None:
        self._client = client
        self._loop = uvloop.new_event_loop()
        self._stopping = asyncio.Event()
        self._stopped = False
        self._lock = threading.Lock()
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

    def close_answer(self, answer: AsyncStream) -> None:
        async def close() -> None:
            answer.close()

        if not self._stopped:
            self.run(close())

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
        await self._client.close()
        # Calls in other threads now fail, each with the error that says whether it was sent.
        if calls := asyncio.all_tasks() - {asyncio.current_task()}:
            _, waiting = await asyncio.wait(calls, timeout=1)
            for call in waiting:
                call.cancel()
            await asyncio.gather(*waiting, return_exceptions=True)


class Stream(Head):
    """An answer whose body is still coming. Iterate over it, or `read` it."""

    def __init__(self, answer: AsyncStream, thread: _LoopThread) -> None:
        super().__init__(answer.outcome)
        self._answer = answer
        self._thread = thread

    def __iter__(self) -> Iterator[bytes]:
        while piece := self._thread.run(self._answer.next_piece()):
            yield piece

    def read(self, max_bytes: int = MAX_BYTES) -> Response:
        return self._thread.run(self._answer.read(max_bytes))


class Client:
    """AsyncClient's methods, blocking. Threads may share one."""

    def __init__(self, url: str, **settings: Unpack[Settings]) -> None:
        self._drive(AsyncClient(url, **settings))

    def _drive(self, client: BaseClient) -> None:
        self._client = client
        self._thread = _LoopThread(self._client)
        self._stop = weakref.finalize(self, self._thread.stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._stop()
        self._thread.join()

    def attest(self) -> Attestation:
        return self._thread.run(self._client.attest())

    def tools(self) -> tuple[Tool, ...]:
        return self._thread.run(self._client.tools())

    def session_key(self) -> str | None:
        return self._thread.run(self._client.session_key())

    def call(
        self,
        tool: str,
        arguments: Params | None = None,
        *,
        max_bytes: int = MAX_BYTES,
        **options: Unpack[CallOptions],
    ) -> Response:
        return self._thread.run(self._client.call(tool, arguments, max_bytes=max_bytes, **options))

    def request(
        self,
        method: str,
        path: str,
        *,
        max_bytes: int = MAX_BYTES,
        **options: Unpack[RequestOptions],
    ) -> Response:
        return self._thread.run(self._client.request(method, path, max_bytes=max_bytes, **options))

    @contextmanager
    def stream(self, method: str, path: str, **options: Unpack[RequestOptions]) -> Iterator[Stream]:
        answer = self._thread.run(self._client.open(method, path, **options))
        try:
            yield Stream(answer, self._thread)
        finally:
            self._thread.close_answer(answer)
        if answer.pending:
            with suppress(ConnectionFailed):  # the client was closed first
                self._thread.run(answer.settled())


class SealedClient(Client):
    """AsyncSealedClient's methods, blocking. Threads may share one."""

    def __init__(self, url: str, session_key: str, **settings: Unpack[SealedSettings]) -> None:
        self._drive(AsyncSealedClient(url, session_key, **settings))
