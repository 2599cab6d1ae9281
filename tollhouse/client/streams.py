"""An answer as it is read. How the reading ends settles the call."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

from tollhouse.attestation.errors import TollhouseError
from tollhouse.client.afterwards import ASKING_SECONDS, Asker, Credentials, Doubt
from tollhouse.client.consent import Hold
from tollhouse.client.errors import OutcomeUnknown
from tollhouse.client.faults import describe
from tollhouse.client.receipt_checker import ReceiptChecker
from tollhouse.client.responses import NOT_CHARGED, Charge, Head, Outcome, Response
from tollhouse.client.transport import Lease
from tollhouse.wire.charges import Statement
from tollhouse.wire.sizes import MIB

MAX_BYTES = 256 * MIB


class Payment(NamedTuple):
    """What it takes to settle an approved call."""

    hold: Hold
    checker: ReceiptChecker | None
    asker: Asker
    credentials: Credentials
    doubt: Callable[[ReceiptChecker | None], Doubt]


class AsyncStream(Head):
    """An answer whose body is still coming. Iterate over it, or `read` it."""

    def __init__(
        self,
        outcome: Outcome,
        lease: Lease,
        payment: Payment | None,
        key: str | None,
        release_key: Callable[[], None],
    ) -> None:
        super().__init__(outcome)
        self._lease: Lease | None = lease
        self._asking: asyncio.Task[None] | None = None
        self._key = key  # as sent, though the head may not show it
        self._release_key = release_key
        self._complete = False
        if payment and not (self.ok and (self.charged or self.pending)):
            payment.hold.not_charged()
            payment = None
        self._payment = payment
        self._checker = payment.checker if payment else None
        if self._checker:
            self._checker.answered(self.status)
            outcome.bundle = "the answer has not been read to its end"

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while piece := await self.next_piece():
            yield piece

    async def next_piece(self) -> bytes:
        """What has arrived, as soon as anything has; b"" at the end."""
        if self._lease is None:
            if self._complete:
                return b""
            raise OutcomeUnknown("the answer was closed before its end", self._key)
        try:
            piece = await self._lease.read()
        except OSError as error:
            self._note_break()
            self.close()
            reason = f"the answer broke off: {describe(error)}"
            raise OutcomeUnknown(reason, self._key) from error
        if self._checker:
            self._checker.received(piece)
        if not (piece or self._complete):  # once, even if two readers were waiting
            self._complete = True
            self.close()
            await self.settled()
            if self._payment and self._checker:
                await self._collect_receipt(self._payment, self._checker)
            self._release_key()
        return piece

    async def read(self, max_bytes: int = MAX_BYTES) -> Response:
        """The rest of the body."""
        pieces, size = [], 0
        try:
            while piece := await self.next_piece():
                pieces.append(piece)
                if (size := size + len(piece)) > max_bytes:
                    reason = f"the answer is larger than {max_bytes} bytes; stream it instead"
                    raise OutcomeUnknown(reason, self._key)
        except asyncio.CancelledError:  # the app may have broken off a moment before
            self._note_break()
            raise
        finally:
            self.close()
        return Response(self.outcome, b"".join(pieces))

    def _note_break(self) -> None:
        """If the app broke off there is no fee; if we or the network did, there is."""
        if self._lease is not None:
            self.outcome.broke = not self.replayed

    def close(self) -> None:
        """Hanging up on a paid answer does not cancel its fee. What is not known is asked for."""
        if self._lease is None:
            return
        lease, self._lease = self._lease, None
        lease.release()
        if (payment := self._payment) is None:
            return
        if not self.pending:
            payment.hold.charged(self.charged, replayed=self.replayed)
        if self.pending or (self._checker and not (self._complete or self.replayed)):
            self._asking = payment.asker.start(self._confirm(payment.doubt(self._checker)))

    @property
    def settling(self) -> bool:
        return self._asking is not None and not self._asking.done()

    async def settled(self) -> None:
        """After `close`, returns once the fee is known, or has been asked for in vain."""
        if self._asking:
            await asyncio.shield(self._asking)

    async def _confirm(self, doubt: Doubt) -> None:
        said = await doubt.asker.resolve(doubt, ASKING_SECONDS)
        if said.state in ("charged", "not_charged"):
            if said.call_id != self.call_id:  # so this call left its key free, and was free itself
                said = Statement("not_charged")
            self.outcome.confirmed = Charge.of(said, self._checker)

    async def _collect_receipt(self, payment: Payment, checker: ReceiptChecker) -> None:
        if not self.charged:
            self.outcome.bundle = NOT_CHARGED
            return
        try:
            compact = self.headers.get("X-Billing-Receipt")
            compact = compact or await payment.asker.receipt(self.call_id, payment.credentials)
            self.outcome.bundle = checker.bundle(compact, self.call_id, self.charged)
        except TollhouseError as error:
            self.outcome.bundle = str(error)
