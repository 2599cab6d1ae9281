"""One call, across all the attempts that an SDK makes at it."""

import asyncio
import dataclasses

from tollhouse.client.base import BaseClient
from tollhouse.client.call import Call
from tollhouse.client.consent import Consent, Offer
from tollhouse.client.key_series import is_spare
from tollhouse.client.responses import PaymentRefused, Response
from tollhouse.client.sdks.requests import SdkRequest
from tollhouse.client.streams import AsyncStream
from tollhouse.wire.sizes import MIB

# The manager's 409 does not say whether a call is still running or its answer is gone. So we ask
# again: for long if the app may still be at work, and else only until the answer would be stored.
RUNNING_SECONDS = 60
STORING_SECONDS = 1

# The app's own failures. They are free whichever attempt it was that ran.
_APP_FAILED = (None, "app_unreachable", "app_failed", "app_timeout")


class PaidCall:
    def __init__(self, earlier: "PaidCall | None" = None) -> None:
        """Given an `earlier` call that may have been charged, this one repeats it."""
        repeated = earlier if earlier and earlier.key else None
        self._key: str | None = repeated.key if repeated else None
        self._offer: Offer | None = repeated.offer if repeated else None
        self._boundary: bytes = repeated._boundary if repeated else b""
        self.has_ended: bool = bool(repeated and repeated.has_ended)  # at the app
        self._running: Call | None = None

    @property
    def key(self) -> str | None:
        """None unless the call may have been charged."""
        return self._key or (self._running.sent_key if self._running else None)

    @property
    def offer(self) -> Offer | None:
        return (self._running and self._running.approved) or self._offer

    async def send(
        self, client: BaseClient, consent: Consent, request: SdkRequest
    ) -> AsyncStream | Response:
        """The app's answer, or the manager's refusal."""
        request.use_boundary(self._boundary)
        self._boundary = request.boundary
        clock = asyncio.get_running_loop().time
        deadline = clock() + (STORING_SECONDS if self.has_ended else RUNNING_SECONDS)
        is_repeat, pause = self._key is not None, 0.02
        while True:
            answer = await self._send_once(client, consent, request)
            if is_repeat and answer.refusal == "idempotency_closed":  # to make room in the budget
                self._key, self.has_ended, is_repeat = None, False, False
                continue
            if not (is_repeat and answer.refusal == "idempotency_conflict" and clock() < deadline):
                return answer
            await asyncio.sleep(pause)
            pause = min(pause * 2, 0.5)

    async def _send_once(
        self, client: BaseClient, consent: Consent, request: SdkRequest
    ) -> AsyncStream | Response:
        options, is_repeat = request.options(), self._key is not None
        if is_repeat:
            options["idempotency_key"] = self._key
            if consent.ask and self._offer:  # a person is asked once
                options["consent"] = dataclasses.replace(consent, ask=self._offer.same_terms)
        self._running = client.new_call(request.method, request.target, options)
        self._running.refuses_mcp = True
        answer: AsyncStream | Response
        try:
            answer = await self._running.run()
        except PaymentRefused as refused:
            answer = refused.response
        finally:
            self._key, self._offer, self._running = self.key, self.offer, None
        if answer.ok:
            self.has_ended = True
        elif answer.refusal in _APP_FAILED or (
            not is_repeat and is_spare(answer.status, answer.refusal)
        ):
            self._key = None
        if answer.refusal and isinstance(answer, AsyncStream):
            return await answer.read(MIB)
        return answer
