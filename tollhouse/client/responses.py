"""Answers, whole and streamed."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
from aiohttp import StreamReader

from tollhouse.attestation.bundle import Bundle
from tollhouse.attestation.errors import TollhouseError
from tollhouse.attestation.receipts import ReceiptError
from tollhouse.client.attesting import Attestation
from tollhouse.client.consent import Hold
from tollhouse.client.errors import OutcomeUnknown, StatusError
from tollhouse.client.receipt_checker import ReceiptChecker
from tollhouse.client.wire import WIRE_ERRORS, describe

MAX_BYTES = 256 * 1024 * 1024
_ERROR_CHARACTERS = 500


@dataclass(slots=True)
class Outcome:
    """What the head of an answer settles."""

    status: int
    headers: Mapping[str, str]
    attestation: Attestation
    idempotency_key: str | None
    bundle: Bundle | str = "no receipt was asked for"  # or why there is none


class Head:
    """What whole and streamed answers have in common."""

    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self.status = outcome.status
        self.headers = outcome.headers  # any case will do; `getall(name)` gives repeats
        self.attestation = outcome.attestation
        self.idempotency_key = outcome.idempotency_key

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.status}, charged {self.charged}>"

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def charged(self) -> int:
        """The fee of `call_id`, in credits. A replay names the first call's fee and adds none."""
        number = self.headers.get("X-Billing-Charged", "").partition(" ")[0]
        return int(number) if number.isdecimal() else 0

    @property
    def call_id(self) -> str | None:
        return self.headers.get("X-Billing-Call-Id")

    @property
    def replayed(self) -> bool:
        return self.headers.get("Idempotent-Replayed") == "true"

    @property
    def refusal(self) -> str | None:
        """The manager's code, if it answered in the app's place."""
        return self.headers.get("X-Tollhouse-Refusal")

    @property
    def bundle(self) -> Bundle:
        """The checked receipt. Raises ReceiptError here, so that a paid answer is never lost."""
        if isinstance(bundle := self._outcome.bundle, str):
            raise ReceiptError(f"there is no receipt: {bundle}")
        return bundle


class Response(Head):
    def __init__(self, outcome: Outcome, body: bytes) -> None:
        super().__init__(outcome)
        self.body = body

    @property
    def text(self) -> str:
        return self.body.decode("utf-8-sig", "replace")

    def json(self) -> Any:
        return msgspec.json.decode(self.body)

    @property
    def error(self) -> str:
        """The `error` of a JSON refusal, or else the start of the body."""
        try:
            text = str(self.json()["error"])
        except (ValueError, LookupError, TypeError, RecursionError):
            text = self.text
        return text.strip()[:_ERROR_CHARACTERS] or "no reason given"

    def raise_for_status(self) -> "Response":
        if not self.ok:
            raise StatusError(self)
        return self


class AsyncStream(Head):
    """An answer whose body is still coming. Iterate over it, or `read` it."""

    def __init__(
        self,
        outcome: Outcome,
        payload: StreamReader,
        release: Callable[[], None],
        hold: Hold | None,
        witness: ReceiptChecker | None,
        fetch: Callable[[str], Awaitable[Response]],
    ) -> None:
        super().__init__(outcome)
        self._payload = payload
        self._release: Callable[[], None] | None = release
        self._hold = hold
        self._witness = witness
        self._fetch = fetch
        self._complete = False
        if hold and not (self.ok and self.charged):
            hold.not_charged()
            self._hold = self._witness = None
        if self._witness:
            self._witness.answered(self.status)
            outcome.bundle = "the answer has not been read to its end"

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while piece := await self.next_piece():
            yield piece

    async def next_piece(self) -> bytes:
        """What has arrived, as soon as anything has; b"" at the end."""
        if self._release is None:
            if self._complete:
                return b""
            raise OutcomeUnknown("the answer was closed before its end", self.idempotency_key)
        try:
            piece = await self._payload.readany()
        except WIRE_ERRORS as error:
            # If the app broke off there is no fee; if the network did, there is.
            if self._hold:
                self._hold.unknown()
            self.close()
            reason = f"the answer broke off: {describe(error)}"
            raise OutcomeUnknown(reason, self.idempotency_key) from error
        if self._witness:
            self._witness.received(piece)
        if not piece:
            self._complete = True
            self.close()
            if self._witness:
                await self._collect_receipt(self._witness)
        return piece

    async def read(self, max_bytes: int = MAX_BYTES) -> Response:
        """The rest of the body."""
        pieces, size = [], 0
        try:
            while piece := await self.next_piece():
                pieces.append(piece)
                if (size := size + len(piece)) > max_bytes:
                    reason = f"the answer is larger than {max_bytes} bytes; stream it instead"
                    raise OutcomeUnknown(reason, self.idempotency_key)
        finally:
            self.close()
        return Response(self._outcome, b"".join(pieces))

    def close(self) -> None:
        """Hanging up on a paid answer does not cancel its fee."""
        if self._release is not None:
            release, self._release = self._release, None
            release()
            if self._hold:
                self._hold.charged(replayed=self.replayed)

    async def _collect_receipt(self, witness: ReceiptChecker) -> None:
        try:
            compact = self.headers.get("X-Billing-Receipt") or await self._fetch_receipt()
            self._outcome.bundle = witness.bundle(compact, self.call_id, self.attestation)
        except TollhouseError as error:
            self._outcome.bundle = str(error)

    async def _fetch_receipt(self) -> str:
        # The manager signs after it has sent the last byte, so we may be a moment early.
        for pause in (0, 0.05, 0.5):
            await asyncio.sleep(pause)
            response = await self._fetch(f"/__privasys/receipts/{self.call_id}")
            if response.status != 404:
                break
        try:
            return str(response.raise_for_status().json()["receipt"])
        except (ValueError, LookupError, TypeError) as error:
            raise ReceiptError("the manager's answer holds none") from error
