"""The blocking clients: an asynchronous one, on an event loop in a thread of its own."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Unpack

from tollhouse.client.asynchronous import AsyncClient
from tollhouse.client.attestation import Attestation
from tollhouse.client.base import BaseClient
from tollhouse.client.errors import ConnectionFailed, OutcomeUnknown
from tollhouse.client.loop_thread import Blocking, LoopThread
from tollhouse.client.messages import Params
from tollhouse.client.options import CallOptions, RequestOptions, SealedSettings, Settings
from tollhouse.client.responses import Charge, Head, Response
from tollhouse.client.sealed import AsyncSealedClient
from tollhouse.client.streams import MAX_BYTES, AsyncStream
from tollhouse.client.uploads import Files
from tollhouse.manifest.model import Tool


class Stream(Head):
    """An answer whose body is still coming. Iterate over it, or `read` it."""

    def __init__(self, answer: AsyncStream, thread: LoopThread) -> None:
        super().__init__(answer.outcome)
        self._answer = answer
        self._thread = thread

    def __iter__(self) -> Iterator[bytes]:
        while piece := self._thread.run(self._answer.next_piece()):
            yield piece

    def read(self, max_bytes: int = MAX_BYTES) -> Response:
        return self._thread.run(self._answer.read(max_bytes))


class Client(Blocking):
    """AsyncClient's methods, blocking. Threads may share one."""

    def __init__(self, url: str, **settings: Unpack[Settings]) -> None:
        self._drive(AsyncClient(url, **settings))

    def _drive(self, client: BaseClient) -> None:
        self._client = client
        self._start(client.close)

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
        files: Files | None = None,
        max_bytes: int = MAX_BYTES,
        **options: Unpack[CallOptions],
    ) -> Response:
        work = self._client.call(tool, arguments, files=files, max_bytes=max_bytes, **options)
        return self._thread.run(work)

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

        async def close() -> None:
            answer.close()

        def settle() -> None:
            if answer.settling:
                with suppress(ConnectionFailed):  # the client was closed first
                    self._thread.run(answer.settled())

        try:
            yield Stream(answer, self._thread)
        except OutcomeUnknown:
            settle()
            raise
        finally:
            self._thread.clean_up(close)
        settle()

    def charge_for(
        self, key: str, *, wait: float = 0, headers: Mapping[str, str] | None = None
    ) -> Charge:
        return self._thread.run(self._client.charge_for(key, wait=wait, headers=headers))


class SealedClient(Client):
    """AsyncSealedClient's methods, blocking. Threads may share one."""

    def __init__(self, url: str, session_key: str, **settings: Unpack[SealedSettings]) -> None:
        self._drive(AsyncSealedClient(url, session_key, **settings))
