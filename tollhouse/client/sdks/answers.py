"""What an SDK is given: the app's answer as it arrives, or an error in a shape that it shows."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Protocol

import msgspec

from tollhouse.attestation.errors import CollateralError, TollhouseError
from tollhouse.attestation.report import VerificationError
from tollhouse.client.errors import BadRequest, ConnectionFailed, ConsentRefused, OutcomeUnknown
from tollhouse.client.responses import Head, PaymentRefused, Response
from tollhouse.client.streams import AsyncStream

_FRAMING = frozenset(("connection", "keep-alive", "trailer", "transfer-encoding"))
_LAST_EVENT = b"[DONE]"
_LINGER_SECONDS = 1

# The status, the code, and whether a retry may help.
_ERRORS: dict[type[TollhouseError], tuple[int, str, bool]] = {
    BadRequest: (400, "bad_request", False),
    ConsentRefused: (402, "consent_refused", False),
    VerificationError: (403, "attestation_failed", False),
    CollateralError: (502, "collateral_unavailable", True),
    ConnectionFailed: (502, "connection_failed", True),
    OutcomeUnknown: (502, "outcome_unknown", True),
}


class Answer(Protocol):
    status: int
    headers: list[tuple[str, str]]
    head: Head | None  # the client's own view, if the app answered

    async def next_piece(self) -> bytes:
        """b"" at the end. Raises OutcomeUnknown."""

    async def close(self) -> None: ...


class ErrorAnswer:
    """An SDK hides any exception as "Connection error" and retries it, so errors are answers."""

    def __init__(self, status: int, code: str, message: str, *, retry: bool = False) -> None:
        # OpenAI's shape and Anthropic's at once.
        error = {"type": code, "code": code, "message": message.encode(errors="replace").decode()}
        self._body = msgspec.json.encode({"type": "error", "error": error})
        self.status = status
        self.head: Head | None = None
        self.headers = [
            ("Content-Type", "application/json"),
            ("Content-Length", str(len(self._body))),
            ("X-Tollhouse-Refusal", code),
            ("X-Should-Retry", "true" if retry else "false"),
        ]

    async def next_piece(self) -> bytes:
        piece, self._body = self._body, b""
        return piece

    async def close(self) -> None:
        """Nothing is open."""


def explain_error(error: TollhouseError) -> ErrorAnswer:
    if isinstance(error, PaymentRefused):
        return explain_refusal(error.response)
    known = (entry for kind, entry in _ERRORS.items() if isinstance(error, kind))
    status, code, retry = next(known, (400, "client_error", False))
    doubt = "; the call may have been charged" if code == "outcome_unknown" else ""
    return ErrorAnswer(status, code, f"{error}{doubt}", retry=retry)


def explain_refusal(refused: Response) -> ErrorAnswer:
    retry = refused.status in (408, 409, 429) or refused.status >= 500
    answer = ErrorAnswer(refused.status, refused.refusal or "", refused.error, retry=retry)
    if pause := refused.headers.get("Retry-After"):
        answer.headers.append(("Retry-After", pause))
    return answer


class AppAnswer:
    def __init__(self, stream: AsyncStream, on_close: Callable[[bool], None]) -> None:
        """`on_close` is told whether the body was read to its end."""
        self.status = stream.status
        self.head: Head | None = stream
        # An app must not be able to have a paid call sent again.
        dropped = _FRAMING | {"x-should-retry"} if stream.ok else _FRAMING
        self.headers = [each for each in stream.headers.items() if each[0].lower() not in dropped]
        self._stream = stream
        self._on_close: Callable[[bool], None] | None = on_close
        self._tail = b""
        self._healthy = True  # whether every read has returned

    async def next_piece(self) -> bytes:
        self._healthy = False
        piece = await self._stream.next_piece()
        self._healthy = True
        self._tail = (self._tail + piece[-16:])[-16:]
        if not piece:
            self._end(complete=True)
        return piece

    async def close(self) -> None:
        try:
            # OpenAI's SDKs hang up at this event, just before the trailer that has a metered fee.
            if self._on_close and self._tail.rstrip().endswith(_LAST_EVENT):
                with contextlib.suppress(TimeoutError, OutcomeUnknown):
                    async with asyncio.timeout(_LINGER_SECONDS):
                        await self.next_piece()
        finally:
            self._end(complete=False)
        if self._healthy:  # so that the budget is right for the next call
            await self._stream.settled()

    def _end(self, *, complete: bool) -> None:
        self._stream.close()
        if on_close := self._on_close:
            self._on_close = None
            on_close(complete)
