"""The shapes of one call: the caller's Request, the app's Answer and our Reply.

Every protocol (plain HTTP, sealed sessions, MCP) turns its input into a Request and supplies a
Reply, and every runtime turns a Request into an Answer. So one gate serves them all.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Protocol

import msgspec

from tollhouse.wire.headers import Headers, sort_request_headers

if TYPE_CHECKING:
    from tollhouse.proxy.core.logs import RequestRecord
    from tollhouse.proxy.evidence.leaves import Leaf

JSON = (b"Content-Type", b"application/json")
PLAIN = (b"Content-Type", b"text/plain; charset=utf-8")
NO_STORE = (b"Cache-Control", b"no-store")


class Refusal(Exception):
    """We answer this request ourselves. `code` is stable; the message is for people."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        headers: Headers = (),
        plain: bool = False,
        details: Mapping[str, object] | None = None,
    ) -> None:
        self.args = (status, code, message, headers, plain, details)  # so that it pickles
        self.status = status
        self.code = code
        self.message = message
        self.headers = headers
        self.plain = plain
        self.details = details or {}

    def render(self) -> tuple[int, Headers, bytes]:
        text = self.message.encode(errors="replace")
        body = text
        if not self.plain:
            body = msgspec.json.encode({"error": text.decode(), "code": self.code, **self.details})
        ours = (b"X-Tollhouse-Refusal", self.code.encode())
        headers = [PLAIN if self.plain else JSON, NO_STORE, ours, *self.headers]
        return self.status, headers, body + b"\n"


def retry_after(seconds: int) -> Headers:
    return [(b"Retry-After", b"%d" % seconds)]


def method_not_allowed(*allowed: str) -> Refusal:
    methods = ", ".join(allowed)
    return Refusal(405, "method_not_allowed", f"use {methods}", [(b"Allow", methods.encode())])


def body_too_large(limit: int) -> Refusal:
    return Refusal(413, "body_too_large", f"the request body exceeds {limit} bytes")


class CallerGone(Exception):
    """The caller hung up, or stopped sending or reading for too long."""


class AppFault(Exception):
    """The app could not be reached, broke off, stalled or sent something that is not HTTP."""

    def __init__(self, reason: str, *, reached: bool = True, timed_out: bool = False) -> None:
        super().__init__(reason)
        self.reached = reached  # whether the app may have seen the request
        self.timed_out = timed_out


class Peer(Protocol):
    """The caller's connection."""

    address: str
    leaf: Leaf
    attestation: str  # the mode last served here: none, deterministic, challenge or batched
    record: RequestRecord  # what the log and the metrics will say of the current request
    gone: bool  # whether the caller hung up or stalled; false if we cut the connection
    run_on: bool  # set it, and the current call is not cancelled when the caller leaves
    # If set, it is told the payer of the current call before dispatch, and may raise Refusal.
    before_sale: Callable[[str], Awaitable[None]] | None

    def export_keying_material(self, label: bytes, context: bytes) -> bytes: ...

    def close_after_reply(self) -> None: ...


class BodyStream(Protocol):
    """A request body that has not all arrived yet."""

    length: int | None

    async def read(self) -> bytes:
        """The next piece, or b"" at the end. Raises Refusal or CallerGone."""


class Request:
    __slots__ = (
        "body",
        "fields",
        "headers",
        "leg",
        "method",
        "passed",
        "peer",
        "subject",
        "subject_pays",
        "target",
        "websocket",
    )

    def __init__(
        self,
        method: str,
        target: str,
        headers: Headers,
        body: bytes | BodyStream,
        peer: Peer,
        leg: str = "attested",
    ) -> None:
        self.method = method
        self.target = target  # path and query, exactly as sent
        self.headers = headers
        self.body = body
        self.peer = peer
        self.leg = leg  # attested, sealed or public
        self.subject: str | None = None  # the user that a sealed session vouches for
        self.subject_pays = False
        self.websocket = False  # if so, `body` is what the caller sends after the handshake
        # `fields` holds the headers that we read, by lower-case name, with repeats joined by
        # commas. `passed` holds those that may go to the app as they are.
        self.fields, self.passed = sort_request_headers(headers)

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]

    def header_values(self, lower_name: bytes) -> list[bytes]:
        return [value for name, value in self.headers if name.lower() == lower_name]

    async def read(self, limit: int) -> bytes:
        """The whole body, for routes that we answer ourselves."""
        body = self.body
        if not isinstance(body, bytes):
            if (body.length or 0) > limit:
                raise body_too_large(limit)
            collected = bytearray()
            while len(collected) <= limit and (piece := await body.read()):
                collected += piece
            body = bytes(collected)
        if len(body) > limit:
            raise body_too_large(limit)
        self.body = body
        return body


class Reply(Protocol):
    """The way back to the caller.

    Each method returns only once the kernel has the bytes, and otherwise raises CallerGone. Fees
    are recorded after that, so a crash can only undercharge.
    """

    @property
    def started(self) -> bool:
        """Whether the caller has been sent the head."""

    async def send(
        self, status: int, headers: Headers, body: bytes, more: bool = False, reason: bytes = b""
    ) -> None:
        """Sends the head and `body`, which is the whole of it unless `more` is true."""

    async def write(self, piece: bytes, more: bool) -> None:
        """Sends a further piece of the body, the last one unless `more` is true."""

    def abort(self) -> None:
        """Ends the reply so that it cannot be taken for complete."""


class ReplyFilter:
    """A Reply that hands everything to another. Subclasses change what they need to."""

    def __init__(self, inner: Reply) -> None:
        self._inner = inner

    @property
    def started(self) -> bool:
        return self._inner.started

    def rewrite(self, status: int, headers: Headers) -> Headers:
        return headers

    async def send(
        self, status: int, headers: Headers, body: bytes, more: bool = False, reason: bytes = b""
    ) -> None:
        await self._inner.send(status, self.rewrite(status, headers), body, more, reason)

    async def write(self, piece: bytes, more: bool) -> None:
        await self._inner.write(piece, more)

    def abort(self) -> None:
        self._inner.abort()


class Answer(Protocol):
    """What the app said. Its head has arrived; its body may still be coming."""

    status: int
    reason: bytes
    headers: list[tuple[bytes, bytes]]
    complete: bool  # whether `take` has nothing more to wait for
    fault: Exception | None  # what `wait` will raise, once `take` has had all that arrived

    def take(self) -> bytes:
        """The part of the body that has arrived since the last call."""

    async def wait(self) -> None:
        """Returns when `take` has something, or the body is complete. Raises AppFault."""

    def close(self) -> None:
        """Frees the connection to the app, and cancels the request if it is unfinished."""


class WholeAnswer:
    """An Answer that is already in memory."""

    reason = b""
    complete = True
    fault: Exception | None = None

    def __init__(self, status: int, headers: Headers, body: bytes) -> None:
        self.status = status
        self.headers = list(headers)
        self._body = body

    def take(self) -> bytes:
        body, self._body = self._body, b""
        return body

    async def wait(self) -> None:
        return

    def close(self) -> None:
        return


class Backend(Protocol):
    """One worker's way to reach one running app."""

    async def send(self, request: Request, header_lines: bytes) -> Answer:
        """Dispatches the request, at most once. Raises AppFault."""

    def close(self) -> None: ...


Handler = Callable[[Request, Reply], Awaitable[None]]


async def send_json(reply: Reply, document: object, status: int = 200) -> None:
    await reply.send(status, [JSON, NO_STORE], msgspec.json.encode(document) + b"\n")


async def refuse(request: Request, reply: Reply, refusal: Refusal) -> None:
    request.peer.record.code = refusal.code
    if reply.started:
        reply.abort()
    else:
        await reply.send(*refusal.render())
