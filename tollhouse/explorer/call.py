"""One call, from its order until its fee is known. No tab has to stay open for it."""

import asyncio
import contextlib
import secrets
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from tollhouse.attestation.errors import TollhouseError
from tollhouse.client.asynchronous import AsyncClient
from tollhouse.client.consent import RETRY_SECONDS, Budget, Consent, Offer
from tollhouse.client.errors import BadRequest
from tollhouse.client.responses import PaymentRefused
from tollhouse.client.streams import AsyncStream
from tollhouse.explorer.answer import Answer
from tollhouse.explorer.fee import Fee
from tollhouse.explorer.listing import Document, Listing, Order, insist_on
from tollhouse.explorer.refusals import explained, unexplained
from tollhouse.wire.sizes import MIB

Stage = Literal["connecting", "waiting", "receiving", "settling", "done", "stopped", "failed"]

_SHOWN_ARGUMENTS = 2000  # characters
_ASKING_PAUSES = (0.25, 0.5, 1, 1, 2, 2, 5)  # seconds; the last is repeated
_NOT_KEPT = "The manager did not keep the rest of this answer. It was charged only once."


@dataclass(frozen=True)
class Surroundings:
    client: AsyncClient
    budget: Budget
    changed: Callable[[], None]
    failed: Callable[[], None]
    make_room: Callable[[int], None]  # for that many more bytes, or raises BadRequest


class Call:
    def __init__(self, number: int, name: str, order: Order, around: Surroundings) -> None:
        self.id = number
        self.order = order
        self.stage: Stage = "connecting"
        self.answer: Answer | None = None
        self.fee = Fee()
        self._name = name
        self._around = around
        self._key = secrets.token_hex(16) if order.approved else None
        self._placed = self._since = time.time()
        self._status: int | None = None
        self._note = ""
        self._may_be_kept = False  # whether the manager may have more of the answer than we do
        self._maybe_sent = False
        self._stream: AsyncStream | None = None
        self._start()

    @property
    def is_running(self) -> bool:
        return self.stage not in ("done", "stopped", "failed")

    @property
    def can_retry(self) -> bool:
        is_recent = time.time() - self._placed < RETRY_SECONDS
        return self._may_be_kept and self.fee.credits > 0 and is_recent and self.task.done()

    @property
    def held_bytes(self) -> int:
        answer = self.answer.held_bytes if self.answer else 0
        return sys.getsizeof(self.order.arguments) + answer + len(self.fee.bundle)

    def document(self) -> Document:
        arguments = self.order.arguments
        return self.fee.document() | {
            "id": self.id,
            "tool": self._name,
            "arguments": arguments[:_SHOWN_ARGUMENTS] + "…" * (len(arguments) > _SHOWN_ARGUMENTS),
            "stage": self.stage,
            "since": self._since,
            "status": self._status,
            "note": self._note,
            "can_retry": self.can_retry,
            "answer": self.answer and self.answer.document(),
        }

    def stop(self) -> None:
        self._exchange.cancel()

    def retry(self) -> None:
        """Collects an answer that has been paid for."""
        if not self.can_retry:
            raise BadRequest("this call cannot be repeated without paying again")
        self._note = ""
        self._enter("connecting")
        self._start()

    def _start(self) -> None:
        self._stream = None
        self._exchange = asyncio.create_task(self._send_and_read())
        self.task = asyncio.create_task(self._see_through())
        self.task.add_done_callback(lambda _: self._around.changed())

    def _enter(self, stage: Stage) -> None:
        self.stage, self._since = stage, time.time()
        self._around.changed()

    async def _see_through(self) -> None:
        ending: Stage = "failed"
        try:
            ending = await self._exchange
        except asyncio.CancelledError:
            if self.task.cancelling():
                raise
            ending = "stopped"
        except PaymentRefused as error:
            self._status, self._note = error.status, explained(error.response, error.reason)
            self._maybe_sent, ending = False, "done"
        except Exception as error:  # whatever it is, the call must end and its fee be shown
            self._note = str(error) or repr(error)
            self._around.failed()
        if self._stream:
            self._enter("settling")
            await self._stream.settled()
            self.fee.learn_from_answer(self._stream)
        elif self._maybe_sent and not self.fee.credits:
            self.fee.unconfirmed = True
        with contextlib.suppress(BadRequest):  # a receipt that was paid for is kept in any case
            self._around.make_room(0)
        self._enter(ending)
        await self._confirm_fee()

    async def _send_and_read(self) -> Stage:
        stream = await self._open()
        try:
            if stream.refusal or (self.fee.credits and not stream.ok):
                return await self._note_refusal(stream)
            self._stream, self._status = stream, stream.status
            await self._read(stream)
        finally:
            stream.close()
        self._may_be_kept = False
        if not (stream.ok or (self.answer and self.answer.body.strip())):
            self._note = unexplained(stream.status)
        return "done"

    async def _open(self) -> AsyncStream:
        client, order = self._around.client, self.order
        listing = Listing(await client.attest())
        method, target, body, media = listing.request_for(order)
        # Under a key that the manager has lost, a retry would be a second purchase.
        if self._key and self.fee.credits and not await Fee.stands(client, self._key):
            raise BadRequest("the manager no longer knows this call, so it was not sent again")

        async def was_approved(offer: Offer) -> bool:
            return (offer.credits, offer.price) == (order.approved, listing.tool_for(order).price)

        call = client.new_call(
            method,
            target,
            {
                "body": body,
                "headers": {"Content-Type": media} if media else None,
                "consent": Consent(budget=self._around.budget, ask=was_approved),
                "idempotency_key": self._key,
                "receipt": True,
            },
        )
        # By itself, the client would follow the app to a new image that asks the same price.
        call.vet = lambda lease: insist_on(order.edition, lease.attestation)
        self._enter("waiting")
        try:
            return await call.run()
        except BaseException:
            self._maybe_sent = call.sent_key is not None
            self._may_be_kept |= self._maybe_sent
            raise

    async def _note_refusal(self, stream: AsyncStream) -> Stage:
        """It leaves alone what an earlier attempt brought."""
        refusal = await stream.read(MIB)
        if not self.fee.credits:
            self._status, self._note = refusal.status, explained(refusal)
            return "done"
        self._may_be_kept = refusal.refusal != "idempotency_conflict"
        self._note = explained(refusal) if self._may_be_kept else _NOT_KEPT
        return "failed"

    async def _read(self, stream: AsyncStream) -> None:
        answer, earlier = Answer(stream.headers.get("Content-Type", "")), self.answer
        self.answer = answer
        self._enter("receiving")
        try:
            async for piece in stream:
                self._around.make_room(len(piece))
                answer.add(piece)
                self._around.changed()
        except TollhouseError:
            self._may_be_kept = True
            raise
        finally:
            answer.end()
            if earlier and len(earlier.body) > len(answer.body):
                self.answer = earlier

    async def _confirm_fee(self) -> None:
        pauses = iter(_ASKING_PAUSES)
        while self._key and self.fee.unconfirmed:
            with contextlib.suppress(TollhouseError):  # it cannot be reached yet
                await self.fee.ask(self._around.client, self._key)
                self._around.changed()
            if self.fee.unconfirmed:
                await asyncio.sleep(next(pauses, _ASKING_PAUSES[-1]))
