"""What a call needs of its way to the app: attested connections, or a sealed session."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from tollhouse.client.attestation import Attestation
from tollhouse.client.messages import Message
from tollhouse.manifest.served import Served


@dataclass(slots=True)
class Request:
    """One attempt to send a message."""

    message: Message
    timeout: float  # for each silence, before or within the answer
    lines: bytes = b""  # the headers that the call adds: its token, key and approval
    paid: bool = False
    observe: Callable[[bytes], None] | None = None  # is shown the body as it is sent


@dataclass(slots=True)
class AnswerHead:
    status: int
    headers: Mapping[str, str]
    trailers: Mapping[str, str]  # filled in when the body has been read
    outdated: bool = False  # refused unrun, under terms that a new lease may find changed
    repeated: bool = False  # the transport sent the request twice, and this answers the second


class ReuseFailed(ConnectionError):
    """No answer came on a connection that had been idle, so the server may just have closed it."""


class Lease(Protocol):
    """One call's use of a transport, until `release`."""

    @property
    def served(self) -> Served | None:
        """The proven price list. The management API has none."""

    @property
    def attestation(self) -> Attestation | None: ...

    @property
    def store(self) -> str:
        """The name of the manager's store of keys, or "" if it gave none."""

    async def prepare(self, request: Request) -> bool:
        """Whether `send` may follow at once. Whatever this raises, the request was not sent."""

    async def send(self, request: Request) -> AnswerHead:
        """Raises OSError, after which the app may or may not have the request."""

    async def read(self) -> bytes:
        """The next piece of the answer's body, or b"" at its end. Raises OSError."""

    def release(self) -> None: ...


class Transport(Protocol):
    def check(self, message: Message, wants_receipt: bool) -> None:
        """Raises BadRequest for a call that cannot go this way."""

    async def acquire(self) -> Lease: ...

    async def close(self) -> None: ...


async def read_all(read: Callable[[], Awaitable[bytes]], most_bytes: int) -> bytes:
    pieces, size = [], 0
    while piece := await read():
        pieces.append(piece)
        if (size := size + len(piece)) > most_bytes:
            raise ConnectionError(f"the answer is larger than {most_bytes} bytes")
    return b"".join(pieces)
