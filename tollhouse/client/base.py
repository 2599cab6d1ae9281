"""The methods that the attesting and the sealed client have in common."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Self, Unpack

from tollhouse.client.attestation import Attestation
from tollhouse.client.call import Call, Caller
from tollhouse.client.consent import Consent
from tollhouse.client.errors import OutcomeUnknown
from tollhouse.client.messages import Origin, Params, tool_request
from tollhouse.client.options import CallOptions, RequestOptions, SharedSettings, client_timeout
from tollhouse.client.responses import Charge, Response
from tollhouse.client.streams import MAX_BYTES, AsyncStream
from tollhouse.client.transport import Transport
from tollhouse.client.uploads import Files
from tollhouse.manifest.model import Tool
from tollhouse.manifest.served import Served


class BaseClient(ABC):
    def __init__(self, origin: Origin, transport: Transport, settings: SharedSettings) -> None:
        self._caller = Caller(
            origin,
            transport,
            settings.get("token"),
            settings.get("consent") or Consent(),
            client_timeout(settings),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        try:
            await self._caller.asker.close()
        finally:
            await self._caller.transport.close()

    @abstractmethod
    async def attest(self) -> Attestation:
        """What the connection that the next call would use has proved."""

    @abstractmethod
    async def session_key(self) -> str | None:
        """The value for a sealed client to pin, or None if the manager signs none."""

    async def tools(self) -> tuple[Tool, ...]:
        """The attested price list."""
        served = await self._price_list()
        return served.manifest.tools if served else ()

    async def call(
        self,
        tool: str,
        arguments: Params | None = None,
        *,
        files: Files | None = None,
        max_bytes: int = MAX_BYTES,
        **options: Unpack[CallOptions],
    ) -> Response:
        """Calls a tool of the attested list by its name."""
        method, target, options["headers"], body = tool_request(
            await self._price_list(), tool, arguments or {}, files, options.get("headers")
        )
        return await self.request(method, target, body=body, max_bytes=max_bytes, **options)

    async def request(
        self,
        method: str,
        path: str,
        *,
        max_bytes: int = MAX_BYTES,
        **options: Unpack[RequestOptions],
    ) -> Response:
        """Any status is returned, except the manager's 402. No redirect is followed."""
        return await (await self.open(method, path, **options)).read(max_bytes)

    @asynccontextmanager
    async def stream(
        self, method: str, path: str, **options: Unpack[RequestOptions]
    ) -> AsyncIterator[AsyncStream]:
        answer = await self.open(method, path, **options)
        try:
            yield answer
        except OutcomeUnknown:
            answer.close()
            await answer.settled()
            raise
        finally:
            answer.close()
        await answer.settled()

    async def open(self, method: str, path: str, **options: Unpack[RequestOptions]) -> AsyncStream:
        """As `stream`, but the caller must `close` the answer."""
        return await self.new_call(method, path, options).run()

    async def charge_for(
        self, key: str, *, wait: float = 0, headers: Mapping[str, str] | None = None
    ) -> Charge:
        """Asks the manager what became of an idempotency key, and settles its budget by that.

        It asks for up to `wait` seconds while the call is running. A key that is found not to be
        charged is closed, so a retry then needs a new one.
        """
        return await self._caller.asker.charge_for(key, headers, wait)

    def new_call(self, method: str, path: str, options: RequestOptions) -> Call:
        """For those who must know how far a call has got, while it runs or after it fails."""
        return Call(self._caller, method, path, options)

    async def _price_list(self) -> Served | None:
        lease = await self._caller.transport.acquire()
        lease.release()
        return lease.served
