"""Carries an SDK's requests over the client, so that none of its retries pays twice.

A paid call that has been sent outlives the attempt that began it. If the SDK times out, its retry
waits for that same answer; if the answer was lost, the retry repeats the call under its key.
"""

import asyncio
import time
from collections.abc import AsyncIterable, Callable
from functools import partial
from typing import NamedTuple, Unpack
from urllib.parse import urljoin

from tollhouse.attestation.errors import TollhouseError
from tollhouse.client.asynchronous import AsyncClient
from tollhouse.client.consent import Consent, Offer
from tollhouse.client.errors import BadRequest, OutcomeUnknown
from tollhouse.client.messages import split_url
from tollhouse.client.options import Settings, max_connections
from tollhouse.client.responses import Head, Response
from tollhouse.client.sdks.answers import (
    Answer,
    AppAnswer,
    ErrorAnswer,
    explain_error,
    explain_refusal,
)
from tollhouse.client.sdks.paid_call import PaidCall
from tollhouse.client.sdks.requests import SdkRequest
from tollhouse.client.sdks.retries import Fate, History
from tollhouse.client.streams import AsyncStream
from tollhouse.wire.headers import Headers

# An SDK's longest pause, and a little. Then an unclaimed answer is closed, and a stream stops.
UNCLAIMED_SECONDS = 10

Sending = asyncio.Task[AsyncStream | Response]


class Timeouts(NamedTuple):
    """As httpx has them."""

    pool: float | None = None
    connect: float | None = None
    write: float | None = None
    read: float | None = None


class TimedOut(Exception):
    def __init__(self, phase: str) -> None:
        super().__init__(f"the {phase} timeout has passed")
        self.phase = phase  # a field of Timeouts


class Report(NamedTuple):
    """A call that was, or may have been, charged."""

    offer: Offer
    head: Head | None  # None if no answer came
    complete: bool


class Forwarder:
    def __init__(
        self,
        url: str,
        on_charge: Callable[[Report], None] = lambda _: None,
        /,
        **settings: Unpack[Settings],
    ) -> None:
        self._origin = split_url(url)[0]
        self.client = AsyncClient(f"https://{self._origin}", **settings)
        self._consent = settings.get("consent") or Consent()
        self._max_connections = max_connections(settings)
        self._on_charge = on_charge
        self._history: History[PaidCall] = History(time.monotonic)
        self._open: dict[PaidCall, Sending] = {}  # each wants or has a connection
        self._unclaimed: dict[PaidCall, asyncio.TimerHandle] = {}
        self._reports: set[asyncio.Task[None]] = (
            set()
        )  # which wait for the manager to confirm a fee

    async def close(self) -> None:
        sending = list(self._open.values())
        for call in list(self._unclaimed):
            self._open[call].cancel()
            self._give_up(call)
        await self.client.close()
        if ending := [*sending, *self._reports]:
            await asyncio.wait(ending, timeout=1)

    async def forward(
        self,
        method: str,
        url: str,
        headers: Headers,
        body: bytes | AsyncIterable[bytes],
        timeouts: Timeouts = Timeouts(),  # noqa: B008
    ) -> Answer:
        """`url` may be only a path. The caller closes the answer. Raises TimedOut."""
        try:
            request = SdkRequest(method, self._target(url), headers, body)
            if request.is_short or self._history.may_be_retry(request):
                await request.read_whole()
            return await self._attempt(request, timeouts)
        except TollhouseError as error:
            return explain_error(error)

    def _target(self, url: str) -> str:
        if url.startswith("/"):
            return url
        if url.startswith("https://") and (parts := split_url(url))[0] == self._origin:
            return parts[1]
        raise BadRequest(f"only https://{self._origin} is attested here; check the base URL")

    async def _attempt(self, request: SdkRequest, timeouts: Timeouts) -> Answer:
        call = self._call_for(request)
        self._history.begin(call, request)
        try:
            if call not in self._open:
                await self._reach(timeouts)
                sending = call.send(self.client, self._consent, request)
                self._open[call] = asyncio.create_task(sending)
            await _wait_for_head(self._open[call], request, timeouts)
        except BaseException:
            self._leave(call, request)
            raise
        if error := self._open[call].exception():
            self._history.end(call, request, Fate.LOST if call.key else Fate.FAILED)
            self._discard(call)
            raise error
        answer = self._open[call].result()
        if isinstance(answer, Response):
            del self._open[call]
            return self._refused(call, request, answer)
        relayed = AppAnswer(answer, partial(self._closed, call, request, answer))
        return await self._kept_to_origin(relayed, request)

    def _call_for(self, request: SdkRequest) -> PaidCall:
        earlier = self._history.repeated_by(request)
        if earlier in self._unclaimed:
            self._unclaimed.pop(earlier).cancel()
            return earlier
        if earlier and earlier not in self._open:
            self._history.forget(earlier)
        return PaidCall(earlier)

    async def _reach(self, timeouts: Timeouts) -> None:
        """Apart from the call, so that the time for which a person is asked does not count."""
        phase = "connect" if len(self._open) < self._max_connections else "pool"
        if (seconds := getattr(timeouts, phase)) is not None:
            try:
                async with asyncio.timeout(seconds):
                    await self.client.attest()
            except TimeoutError:
                raise TimedOut(phase) from None

    # How an attempt ends.

    def _leave(self, call: PaidCall, request: SdkRequest) -> None:
        """The SDK has gone before the head came."""
        self._history.end(call, request, Fate.LOST if call.key else Fate.FAILED)
        if (sending := self._open.get(call)) is None:
            return
        if call.key and request.body_hash:
            loop = asyncio.get_running_loop()
            self._unclaimed[call] = loop.call_later(UNCLAIMED_SECONDS, self._give_up, call)
        else:  # it is free or unsent, or the rest of its upload will never come
            call.has_ended = True
            sending.cancel()
            sending.add_done_callback(lambda _: self._discard(call))

    def _give_up(self, call: PaidCall) -> None:
        """Until its head comes a call may still be claimed: it would run on at the app anyway."""
        if call not in self._unclaimed:
            return
        if self._open[call].done():
            self._unclaimed.pop(call).cancel()
            self._discard(call)
        else:
            self._open[call].add_done_callback(lambda _: self._give_up(call))

    def _discard(self, call: PaidCall) -> None:
        """Ends a call whose answer, if it has one, goes to nobody."""
        sending = self._open.pop(call)
        error = sending.cancelled() or sending.exception()
        if not error and isinstance(answer := sending.result(), AsyncStream):
            answer.close()
            self._report(call, answer, complete=False)
        elif sending.cancelled() or isinstance(error, OutcomeUnknown):
            self._report(call, None, complete=False)

    def _refused(self, call: PaidCall, request: SdkRequest, refused: Response) -> Answer:
        if refused.refusal == "idempotency_conflict" and call.has_ended:
            self._history.end(call, request, Fate.SERVED)
            message = (
                "an earlier attempt broke off and may have been charged; its answer was not kept,"
                " and it is not run again, so as not to pay twice"
            )
            return ErrorAnswer(410, "answer_lost", message)
        self._history.end(call, request, Fate.LOST if call.key else Fate.FAILED)
        return explain_refusal(refused)

    def _closed(
        self, call: PaidCall, request: SdkRequest, answer: AsyncStream, complete: bool
    ) -> None:
        del self._open[call]
        # Nobody leaves a document half read on purpose, as they may a stream.
        kind = answer.headers.get("Content-Type", "").partition(";")[0]
        is_document = "Content-Length" in answer.headers or kind == "application/json"
        paid_fate = Fate.LOST if is_document and not complete else Fate.SERVED
        self._history.end(call, request, paid_fate if call.key else Fate.FAILED)
        self._report(call, answer, complete=complete)

    def _report(self, call: PaidCall, answer: AsyncStream | None, *, complete: bool) -> None:
        if not (call.key and call.offer):
            return
        charge = Report(call.offer, answer, complete)
        if answer and answer.pending:
            task = asyncio.create_task(answer.settled())
            self._reports.add(task)
            task.add_done_callback(self._reports.discard)
            task.add_done_callback(lambda _: self._on_charge(charge))
        else:
            self._on_charge(charge)

    async def _kept_to_origin(self, answer: AppAnswer, request: SdkRequest) -> Answer:
        """An SDK follows a redirect by itself, and would take the prompt and its key along."""
        for index, (name, value) in enumerate(answer.headers):
            if 300 <= answer.status < 400 and name.lower() == "location":
                try:
                    target = self._target(urljoin(f"https://{self._origin}{request.target}", value))
                except ValueError:
                    target = "//"
                if target.startswith(("//", "/\\")):
                    await answer.close()
                    message = "the app redirects to another origin, which is not attested"
                    return ErrorAnswer(403, "foreign_redirect", message)
                answer.headers[index] = name, target
        return answer


async def _wait_for_head(sending: Sending, request: SdkRequest, timeouts: Timeouts) -> None:
    since = time.monotonic()
    while not sending.done():
        phase = "read" if request.body_hash else "write"
        seconds = getattr(timeouts, phase)
        left = seconds and max(since, request.progress_time) + seconds - time.monotonic()
        if left is not None and left <= 0:
            raise TimedOut(phase)
        if phase == "write":  # the upload may end at any moment, and the other limit then applies
            left = min(left or 0.1, 0.1)
        await asyncio.wait([sending], timeout=left)
