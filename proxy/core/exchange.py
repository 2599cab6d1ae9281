"""The shapes of one call: the caller's Request, the app's Answer and our Reply.

Every protocol (plain HTTP, sealed sessions, MCP) turns its input into a Request and supplies a
Reply, and every runtime turns a Request into an Answer. So one gate serves them all.
"""

import io
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

import msgspec
from mypy_extensions import mypyc_attr

from tollhouse.manifest.price import Price
from tollhouse.proxy.core.errors import Refusal, bad_request, body_too_large
from tollhouse.proxy.core.holds import CAP_MARK, Holds
from tollhouse.proxy.core.leaf import Leaf
from tollhouse.proxy.core.logs import RequestRecord
from tollhouse.proxy.core.shares.usage import Owner
from tollhouse.wire.headers import JSON, NO_STORE, BadHeader, Headers, sort_request_headers


class Peer(Protocol):
    """The caller's connection."""

    address: str
    client: str  # the address, as shares count it
    leaf: Leaf
    attestation: str  # the mode last served here: none, deterministic, challenge or batched
    gone: bool  # whether the caller hung up or stalled; false if we cut the connection

    def export_keying_material(self, label: bytes, context: bytes) -> bytes: ...

    def close_after_reply(self) -> None: ...

    def count_as(self, payer: str | None) -> None:
        """Makes the connection part of that payer's share, or of its address's. Raises Refusal."""

    def hold_memory(self, owner: Owner, size: int) -> None:
        """Until the current call ends. Raises Refusal."""


@dataclass(frozen=True, slots=True)
class Alias:
    """Another route to a tool, with its own form of the answer. A receipt names both."""

    target: str
    present: Callable[["Reply"], "Reply"]


class Meter(Protocol):
    async def fee_of_whole(self, body: bytes) -> int: ...


class Context:
    """What belongs to one call, through whatever protocols it is unwrapped."""

    payer: str | None = None
    api_key: str | None = None  # the id of the key that names the payer
    asserted: str | None = None  # the user whom the app is told of, who need not be the payer
    price: Price | None = None  # once the payer has approved it
    holds: Holds = ()
    outlives_caller: bool = False  # if so, the call is not cancelled when the caller leaves
    # If set, it is told the payer before a paid call is dispatched, and may raise Refusal.
    check_payer: Callable[[str], Awaitable[None]] | None = None
    alias: Alias | None = None
    at_mcp_endpoint: bool = False  # if so, a token that was issued for that endpoint counts
    uncounted_bytes: int = 0  # buffered, but too few as yet to be worth a share

    def __init__(self, record: RequestRecord, sender: object) -> None:
        self.record = record  # what the log and the metrics will say of it
        # Whose bytes these are: a connection or a sealed session. None if a gateway mixes them.
        self.sender = sender
        self.meter: Meter | None = None  # during the dispatch, if the price depends on the answer

    @property
    def party(self) -> str | None:
        """Whose calls may share a connection or a session. Each API key may be another person's."""
        return CAP_MARK + self.api_key if self.api_key else self.payer


class BodyStream(Protocol):
    """A request body that has not all arrived yet."""

    length: int | None

    async def read(self) -> bytes:
        """The next piece, or b"" at the end. Raises Refusal or CallerGone."""


class CountedBody:
    """Tells `count` the size of each piece as it passes. That may raise Refusal."""

    def __init__(self, body: BodyStream, count: Callable[[int], None]) -> None:
        self.length = body.length
        self._body = body
        self._count = count

    async def read(self) -> bytes:
        piece = await self._body.read()
        self._count(len(piece))
        return piece


class Request:
    __slots__ = (
        "body",
        "context",
        "fields",
        "headers",
        "leg",
        "method",
        "passed",
        "path",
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
        context: Context,
        leg: str = "attested",
    ) -> None:
        self.method = method
        self.target = target  # path and query, exactly as sent
        self.path = target.partition("?")[0]
        self.headers = headers
        self.body = body
        self.peer = peer
        self.context = context
        self.leg = leg  # attested, sealed or public
        self.subject: str | None = None  # the user that a sealed session vouches for
        self.subject_pays = False
        self.websocket = False  # if so, `body` is what the caller sends after the handshake
        # `fields` holds the headers by lower-case name, with repeats joined by commas. `passed`
        # holds the lines that may go to the app as they are.
        try:
            self.fields, self.passed = sort_request_headers(headers)
        except BadHeader as error:
            raise bad_request(str(error)) from None

    def unwrapped(
        self, method: str, target: str, headers: Headers, body: bytes | BodyStream, leg: str
    ) -> "Request":
        """The request that a protocol finds inside this one."""
        inner = Request(method, target, headers, body, self.peer, self.context, leg)
        inner.subject, inner.subject_pays = self.subject, self.subject_pays
        return inner

    @property
    def owner(self) -> Owner:
        # An address is wrapped, so that no subject can be named after one.
        return self.context.record.app, self.context.payer or (self.peer.client,)

    def header_values(self, lower_name: bytes) -> list[bytes]:
        return [value for name, value in self.headers if name.lower() == lower_name]

    def check_length(self, limit: int) -> None:
        if not isinstance(self.body, bytes) and (self.body.length or 0) > limit:
            raise body_too_large(limit)

    async def read(self, limit: int) -> bytes:
        """The whole body, for routes that we answer ourselves."""
        self.check_length(limit)
        body = self.body
        if not isinstance(body, bytes):
            collected = io.BytesIO()  # unlike a bytearray, it becomes bytes with no copy
            while collected.tell() <= limit and (piece := await body.read()):
                collected.write(piece)
            body = collected.getvalue()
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

    async def write(self, piece: bytes, more: bool, trailers: Headers = ()) -> None:
        """Sends a further piece of the body, the last one unless `more` is true."""

    def abort(self) -> None:
        """Ends the reply so that it cannot be taken for complete."""


@mypyc_attr(allow_interpreted_subclasses=True)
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

    async def write(self, piece: bytes, more: bool, trailers: Headers = ()) -> None:
        await self._inner.write(piece, more, trailers)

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

    def excuse(self, seconds: float) -> None:
        """We have just left it unread for this long for a reason of our own, not the caller's."""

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

    def excuse(self, seconds: float) -> None:
        return

    def close(self) -> None:
        return


async def gather(answer: Answer, count: Callable[[int], None]) -> bytes:
    """The whole body. `count` is told the size of each piece, and may raise Refusal."""
    pieces = []
    while True:
        pieces.append(piece := answer.take())
        count(len(piece))
        if answer.complete:
            return b"".join(pieces)
        await answer.wait()


class Backend(Protocol):
    """One worker's way to reach one running app."""

    async def send(self, request: Request, header_lines: bytes) -> Answer:
        """Dispatches the request, at most once. Raises AppFault."""

    def close(self) -> None: ...


Handler = Callable[[Request, Reply], Awaitable[None]]


async def send_json(
    reply: Reply, document: object, status: int = 200, headers: Headers = ()
) -> None:
    await reply.send(status, [JSON, NO_STORE, *headers], msgspec.json.encode(document) + b"\n")


async def refuse(context: Context, reply: Reply, refusal: Refusal) -> None:
    context.record.code = refusal.code
    if reply.started:
        reply.abort()
    else:
        await reply.send(*refusal.render())
