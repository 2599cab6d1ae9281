"""The flow of every call, on either transport: price, consent, key, send, settle."""

from collections.abc import Callable, Hashable
from functools import partial

import msgspec

from tollhouse.client.afterwards import Asker, Doubt, Moment, now
from tollhouse.client.consent import Consent, Hold, Offer
from tollhouse.client.credentials import Token, authorization_line, credentials_in, payer_of
from tollhouse.client.errors import BadRequest, ConnectionFailed, ConsentRefused, OutcomeUnknown
from tollhouse.client.faults import describe
from tollhouse.client.key_series import IdleSeries, SeriesKey, is_spare
from tollhouse.client.messages import WALLET_PROOF, Message, Origin, header_line
from tollhouse.client.options import RequestOptions, check_names, checked_timeout
from tollhouse.client.receipt_checker import ReceiptChecker
from tollhouse.client.responses import NOT_CHARGED, Outcome, PaymentRefused, Response
from tollhouse.client.streams import AsyncStream, Payment
from tollhouse.client.transport import AnswerHead, Lease, Request, ReuseFailed, Transport
from tollhouse.manifest.mcp_paths import is_endpoint
from tollhouse.manifest.routes import BadPath, route_key
from tollhouse.manifest.when import Unclear
from tollhouse.wire.price import price_text

ATTEMPTS = 4  # each after a refusal that proves the app never got the request


class Caller:
    """What all the calls of one client share."""

    def __init__(
        self,
        origin: Origin,
        transport: Transport,
        token: Token | None,
        consent: Consent,
        timeout: float,
    ) -> None:
        self.origin = origin
        self.transport = transport
        self.token = token
        self.consent = consent
        self.timeout = timeout
        self.idle_series = IdleSeries()
        self.asker = Asker(origin, token, self._fetch)

    async def _fetch(self, method: str, path: str, options: RequestOptions) -> Response:
        return await (await Call(self, method, path, options).run()).read()


class Call:
    """One request, up to the head of its answer. The stream that it returns settles the rest."""

    def __init__(self, caller: Caller, method: str, path: str, options: RequestOptions) -> None:
        check_names(options, RequestOptions.__optional_keys__)
        self._caller = caller
        self._timeout = checked_timeout(options.get("timeout"), caller.timeout)
        self._consent = options.get("consent") or caller.consent
        self._headers = options.get("headers")
        self._wants_receipt = options.get("receipt", False)
        self._key = options.get("idempotency_key")
        if self._key == "":  # as from an unset variable in a script's retry
            raise BadRequest("the idempotency key is empty")
        self._message = Message(
            caller.origin,
            method,
            path,
            params=options.get("params"),
            headers=self._headers,
            json=options.get("json", msgspec.UNSET),
            body=options.get("body", b""),
            form=options.get("form"),
            files=options.get("files"),
        )
        caller.transport.check(self._message, self._wants_receipt)
        self._hold: Hold | None = None
        self._payer: Hashable = None
        self._own_key: SeriesKey | None = None  # never the user's, whatever form that has
        self._sent: tuple[str, Moment] | None = None  # the store and time of the latest attempt
        self.approved: Offer | None = None  # the latest, however the call then ended
        # For another program's request: an MCP message can approve its own price, past any budget.
        self.refuses_mcp = False
        # Sees each lease before anything is sent on it, and raises if the call must not go there.
        self.vet: Callable[[Lease], None] | None = None
        self._refused_unrun = False  # of the latest attempt

    @property
    def sent_key(self) -> str | None:
        """The key under which to repeat an approved call that the app may have got."""
        return self._key if self._sent and self.approved and not self._refused_unrun else None

    async def run(self) -> AsyncStream:
        try:
            answer = await self._final_answer()
        except BaseException:
            self._withdraw()
            if self._own_key and not self._sent:
                self._caller.idle_series.give_back_unsent(self._own_key)
            raise
        if answer.status == 402 and answer.refusal and self._message.method != "HEAD":
            raise PaymentRefused(await answer.read())
        return answer

    async def _final_answer(self) -> AsyncStream:
        attempts_left = ATTEMPTS
        while True:
            attempts_left -= 1
            try:
                lease, request = await self._approved_request()
            except ConsentRefused as refusal:  # by now it holds no connection, which asking needs
                budget = self._consent.budget if refusal.over_budget else None
                if not (budget and await self._caller.asker.make_room(budget, refusal.price)):
                    raise
                lease, request = await self._approved_request()
            checker = self._receipt_checker(request)
            try:
                head = await self._send(lease, request, checker)
            except OSError as error:
                if isinstance(error, ReuseFailed) and attempts_left and self._is_harmless():
                    continue
                reason = f"no answer from {self._caller.origin}: {describe(error)}"
                raise OutcomeUnknown(reason, self._key) from error
            if not (head.outdated and attempts_left):
                return self._stream(lease, head, checker)
            # The app has been replaced. The approval stands if the next lease proves its price.
            lease.release()
            self._refused_unrun = True
            if self._message.body_taken:
                raise ConnectionFailed(
                    "the app was replaced, and a streamed body cannot be sent again; "
                    "nothing was charged"
                )

    # Price, consent and key.

    async def _approved_request(self) -> tuple[Lease, Request]:
        """A lease whose proven price is approved, and what to send on it."""
        for _ in range(ATTEMPTS):
            lease = await self._caller.transport.acquire()
            try:
                if self.vet:
                    self.vet(lease)
                offer = self._offer(lease)
                own = "authorization" in self._message.names
                authorization = b"" if own else await authorization_line(self._caller.token)
                self._withdraw_if_changed(offer, authorization, lease.store)
                unapproved = None if self._hold else offer
                if unapproved and (not self._consent.ask or self._may_be_exempt(unapproved)):
                    await self._approve(unapproved, lease.store)
                    unapproved = None
                if not unapproved:
                    lines = authorization + self._payment_lines()
                    request = Request(self._message, self._timeout, lines, self._hold is not None)
                    if await lease.prepare(request):
                        return lease, request
            except BaseException:
                lease.release()
                raise
            lease.release()
            if unapproved:  # a person may take minutes, so no connection waits for the answer
                await self._approve(unapproved, lease.store)
        raise ConnectionFailed(f"the price or the connection changed {ATTEMPTS} times in a row")

    def _offer(self, lease: Lease) -> Offer | None:
        if (served := lease.served) is None:
            return None
        message = self._message
        try:
            manifest, path = served.manifest, message.path
            key = route_key(path)
            if self.refuses_mcp and is_endpoint(manifest.mcp, key):
                raise BadRequest("the MCP endpoint is not served here; use `tollhouse mcp`")
            route = manifest.mcp_route_at(path) or manifest.route(key)
            if route.needs_choice(message.method):
                route = message.chosen(route)
        except (BadPath, Unclear) as error:
            raise BadRequest(str(error)) from None
        tool, price = route.priced, route.price_for(message.method)
        return Offer(tool, price.most, lease.attestation) if tool and price else None

    async def _approve(self, offer: Offer, store: str) -> None:
        if self._key is None:
            self._own_key = self._caller.idle_series.take()
            self._key = self._own_key.text
        call = self._caller.origin, self._message.method, self._message.target, self._key
        try:
            self._hold = await self._consent.approve(offer, (*call, self._payer), store)
            self.approved = offer
        except ConsentRefused:
            if not self._may_be_exempt(offer):
                raise

    def _may_be_exempt(self, offer: Offer) -> bool:
        """Sent with no approval, such a call is free or refused, and never charged."""
        price = offer.tool.price
        return WALLET_PROOF in self._message.names and price is not None and price.free_for_wallet

    def _withdraw_if_changed(self, offer: Offer | None, authorization: bytes, store: str) -> None:
        """An approval is for one price and one payer, and a retry's for one store."""
        payer = payer_of(authorization, self._headers) if offer else None
        hold = self._hold
        same_terms = offer and hold and offer.same_terms(hold.offer) and hold.move_to(store)
        if not (same_terms and payer == self._payer):
            self._withdraw()
        self._payer = payer

    def _withdraw(self) -> None:
        if self._hold:
            self._hold.not_charged()  # unless it has already ended as unknown
            self._hold = None

    def _payment_lines(self) -> bytes:
        lines = header_line("Idempotency-Key", self._key) if self._key else b""
        # With a wallet's proof and no header, a Wasm app would take an approval from the body.
        if self._hold or WALLET_PROOF in self._message.names:
            approved = self._hold.offer.price.text if self._hold else price_text(0)
            lines += b"X-Billing-Approved: %s\r\n" % approved.encode()
        if self._hold and self._wants_receipt:
            lines += b"X-Billing-Receipt: request\r\n"
        return lines

    # Send and settle.

    def _receipt_checker(self, request: Request) -> ReceiptChecker | None:
        if not (self._hold and self._wants_receipt):
            return None
        checker = ReceiptChecker(self._message, self._hold.offer)
        request.observe = checker.sent
        return checker

    async def _send(
        self, lease: Lease, request: Request, checker: ReceiptChecker | None
    ) -> AnswerHead:
        self._sent, self._refused_unrun = (lease.store, now()), False
        if self._key and not self._own_key:
            self._caller.asker.note_retry(self._key, self._payer, lease.store)
        try:
            return await lease.send(request)
        except BaseException:
            lease.release()
            if self._hold:
                self._doubt(checker)
            raise

    def _doubt(self, checker: ReceiptChecker | None) -> Doubt:
        """Leaves the latest attempt's credits reserved, until the manager confirms its fee."""
        hold, asker = self._hold, self._caller.asker
        if not (hold and self._key and self._sent):
            raise RuntimeError("no approved request has been sent")
        light = checker and checker.without_bodies()
        doubt = Doubt(
            asker, self._key, self._payer, credentials_in(self._headers), *self._sent, light
        )
        if hold.earlier:
            doubt.include(hold.earlier)
        asker.remember(doubt)
        hold.unknown(doubt)
        return doubt

    def _is_harmless(self) -> bool:
        """Whether the request may be sent again, though the app may have got it."""
        free_read = self._hold is None and self._message.method in ("GET", "HEAD")
        return free_read and not self._message.body_taken

    def _stream(
        self, lease: Lease, head: AnswerHead, checker: ReceiptChecker | None
    ) -> AsyncStream:
        refusal = head.headers.get("X-Tollhouse-Refusal")
        shown = None if self._own_key and is_spare(head.status, refusal) else self._key
        outcome = Outcome(head.status, head.headers, lease.attestation, shown, head.trailers)
        if self._wants_receipt:
            outcome.bundle = NOT_CHARGED
        hold, asker = self._hold, self._caller.asker
        payment = Payment(hold, checker, asker, self._headers, self._doubt) if hold else None
        answer = AsyncStream(
            outcome, lease, payment, self._key, partial(self._release_key, refusal)
        )
        if hold and head.repeated and answer.replayed:
            self._doubt(checker)  # its fee may be the first copy's, and not an earlier call's
        return answer

    def _release_key(self, refusal: str | None) -> None:
        if self._own_key:
            self._caller.idle_series.give_back_answered(self._own_key, refusal)
