"""An answer as it is read. How the reading ends settles the call."""

import asyncio
from collections.abc import AsyncIterator, Callable

from tollhouse.attestation.errors import TollhouseError
from tollhouse.client.afterwards import Fetch, fetch_charge, fetch_receipt
from tollhouse.client.consent import Hold
from tollhouse.client.errors import OutcomeUnknown, describe
from tollhouse.client.receipt_checker import ReceiptChecker
from tollhouse.client.responses import Head, Outcome, Response
from tollhouse.client.transport import Lease
from tollhouse.wire.sizes import MIB

MAX_BYTES = 256 * MIB


class AsyncStream(Head):
    """An answer whose body is still coming. Iterate over it, or `read` it."""

    def __init__(
        self,
        outcome: Outcome,
        lease: Lease,
        hold: Hold | None,
        checker: ReceiptChecker | None,
        fetch: Fetch,
        settling: set[asyncio.Task[None]],
        key: str | None,
        release_key: Callable[[], None],
    ) -> None:
        super().__init__(outcome)
        self._lease: Lease | None = lease
        self._hold = hold
        self._checker = checker
        self._fetch = fetch
        self._settling = settling  # of all the client's calls
        self._asking: asyncio.Task[None] | None = None
        self._key = key  # as sent, though the head may not show it
        self._release_key = release_key
        self._complete = False
        if hold and not (self.ok and (self.charged or self.pending)):
            hold.not_charged()
            self._hold = self._checker = None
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
            # If the app broke off there is no fee; if the network did, there is.
            if self._hold and not self.pending:
                self._hold.unknown()
            self.close()
            reason = f"the answer broke off: {describe(error)}"
            raise OutcomeUnknown(reason, self._key) from error
        if self._checker:
            self._checker.received(piece)
        if not (piece or self._complete):  # once, even if two readers were waiting
            self._complete = True
            self.close()
            await self.settled()
            if self._checker and not self.charged:
                self.outcome.bundle = "the call was not charged"
            elif self._checker:
                await self._collect_receipt(self._checker)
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
        finally:
            self.close()
        return Response(self.outcome, b"".join(pieces))

    def close(self) -> None:
        """Hanging up on a paid answer does not cancel its fee. A metered fee is then asked for."""
        if self._lease is not None:
            lease, self._lease = self._lease, None
            lease.release()
            if self.pending:
                self._asking = task = asyncio.get_running_loop().create_task(self._ask_for_fee())
                self._settling.add(task)
                task.add_done_callback(self._settling.discard)
            elif self._hold:
                self._hold.charged(self.charged, replayed=self.replayed)

    async def settled(self) -> None:
        """After `close`, returns once the fee is known, or has been asked for in vain."""
        if self._asking:
            await asyncio.shield(self._asking)

    async def _ask_for_fee(self) -> None:
        try:
            self.outcome.trailers = await fetch_charge(self._fetch, self.call_id) or {}
        finally:
            if self._hold and self.pending:
                self._hold.unknown()
            elif self._hold:
                self._hold.charged(self.charged, replayed=False)

    async def _collect_receipt(self, checker: ReceiptChecker) -> None:
        try:
            compact = self.headers.get("X-Billing-Receipt")
            compact = compact or await fetch_receipt(self._fetch, self.call_id)
            self.outcome.bundle = checker.bundle(compact, self.call_id, self.charged)
        except TollhouseError as error:
            self.outcome.bundle = str(error)
