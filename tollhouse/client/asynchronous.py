"""The client. A call goes: attest, price, consent, send, settle."""

import functools
import inspect
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Self, TypedDict, Unpack

import jwt
import msgspec

from tollhouse.attestation.policy import Policy
from tollhouse.attestation.sealed.session_key import SESSION_KEY_PATH, read_session_key
from tollhouse.client.attesting import Attestation, Attester
from tollhouse.client.consent import Consent, Hold, Offer
from tollhouse.client.errors import (
    BadRequest,
    ConnectionFailed,
    ConsentRefused,
    OutcomeUnknown,
    PaymentRefused,
)
from tollhouse.client.messages import (
    Body,
    Message,
    Origin,
    Params,
    header_line,
    split_url,
    tool_request,
)
from tollhouse.client.pool import Link, Pool
from tollhouse.client.receipt_checker import ReceiptChecker
from tollhouse.client.responses import MAX_BYTES, AsyncStream, Outcome, Response
from tollhouse.client.trust import File, collateral_source, read_trust
from tollhouse.client.wire import WIRE_ERRORS, describe
from tollhouse.manifest.model import Tool
from tollhouse.manifest.routes import RESERVED, BadPath, route_key
from tollhouse.manifest.served import Served

Token = str | Callable[[], str | Awaitable[str]]

ATTEMPTS = 4  # each after a refusal that proves the app never got the request
_WALLET_PROOF = "x-privasys-wallet-proof"
_OUT_OF_DATE = ("misdirected", "approval_required", "approval_mismatch")


class Settings(TypedDict, total=False):
    """The arguments of a client."""

    token: Token | None
    policy: Policy | File | None
    ca: File | bytes | None
    allow_simulated: bool
    collateral: File | Sequence[File]
    consent: Consent
    timeout: float
    connect_to: tuple[str, int] | None
    max_connections: int
    reattest_seconds: float


class CallOptions(TypedDict, total=False):
    headers: Mapping[str, str] | None
    consent: Consent | None
    idempotency_key: str | None
    receipt: bool
    timeout: float | None


class RequestOptions(CallOptions, total=False):
    params: Params | None
    json: object
    body: Body


class AsyncClient:
    """Calls one app, or one manager's management API, over attested connections only."""

    def __init__(self, url: str, **settings: Unpack[Settings]) -> None:
        _check_names(settings, Settings.__optional_keys__)
        self._adopt(url, settings.get("token"), settings.get("consent"), settings.get("timeout"))
        trust = read_trust(
            settings.get("policy"), settings.get("ca"), settings.get("allow_simulated", False)
        )
        address, size = settings.get("connect_to"), settings.get("max_connections", 100)
        if size < 1:
            raise BadRequest("max_connections must be 1 or more")
        self._pool = Pool(
            self._origin,
            Origin(*address) if address else self._origin,
            Attester(self._origin, trust, collateral_source(settings.get("collateral", ()))),
            size,
            settings.get("reattest_seconds", 300),
        )

    def _adopt(
        self, url: str, token: Token | None, consent: Consent | None, timeout: float | None
    ) -> None:
        """The settings that a sealed client has too."""
        self._origin, path = split_url(url)
        if path != "/":
            raise BadRequest(f'a client takes a URL with no path: "https://{self._origin}"')
        self._token = token
        self._consent = consent or Consent()
        _check_timeout(timeout)
        self._timeout = timeout or 930  # a little over the manager's own limit

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._pool.close()

    async def attest(self) -> Attestation:
        """What the connection that the next call would use has proved."""
        link = await self._pool.acquire()
        self._pool.release(link)
        return link.attestation

    async def tools(self) -> tuple[Tool, ...]:
        """The attested price list."""
        served = await self._price_list()
        return served.manifest.tools if served else ()

    async def _price_list(self) -> Served | None:
        return (await self.attest()).served

    async def session_key(self) -> str | None:
        """The value for a sealed client to pin, or None if the manager signs none."""
        response = await self.request("GET", SESSION_KEY_PATH, max_bytes=64 * 1024)
        return read_session_key(response.body, response.attestation.leaf) if response.ok else None

    async def call(
        self,
        tool: str,
        arguments: Params | None = None,
        *,
        max_bytes: int = MAX_BYTES,
        **options: Unpack[CallOptions],
    ) -> Response:
        """Calls a tool of the attested list by its name."""
        method, target, json = tool_request(await self._price_list(), tool, arguments or {})
        return await self.request(method, target, json=json, max_bytes=max_bytes, **options)

    async def request(
        self,
        method: str,
        path: str,
        *,
        max_bytes: int = MAX_BYTES,
        **options: Unpack[RequestOptions],
    ) -> Response:
        """Any status is returned, except the manager's 402. No redirect is followed."""
        return await (await self.open(method, path, **options)).read(max_bytes)

    @asynccontextmanager
    async def stream(
        self, method: str, path: str, **options: Unpack[RequestOptions]
    ) -> AsyncIterator[AsyncStream]:
        answer = await self.open(method, path, **options)
        try:
            yield answer
        finally:
            answer.close()

    async def open(self, method: str, path: str, **options: Unpack[RequestOptions]) -> AsyncStream:
        """As `stream`, but the caller must `close` the answer."""
        call = _Call(self, self._message(method, path, options), options)
        try:
            return await call.run()
        except BaseException:
            call.withdraw()
            raise

    def _message(self, method: str, path: str, options: RequestOptions) -> Message:
        _check_names(options, RequestOptions.__optional_keys__)
        _check_timeout(options.get("timeout"))
        if options.get("idempotency_key") == "":  # as from an unset variable in a script's retry
            raise BadRequest("the idempotency key is empty")
        return Message(
            self._origin,
            method,
            path,
            params=options.get("params"),
            headers=options.get("headers"),
            json=options.get("json", msgspec.UNSET),
            body=options.get("body", b""),
        )

    async def _authorization(self) -> bytes:
        token = self._token() if callable(self._token) else self._token
        if not isinstance(token, str | None):
            token = await token if inspect.isawaitable(token) else None
        return _bearer_line(token) if token else b""


class _Call:
    """One request, from the first connection to the head of its answer."""

    def __init__(self, client: AsyncClient, message: Message, options: RequestOptions) -> None:
        self._client = client
        self._pool = client._pool
        self._message = message
        self._options = options
        self._consent = options.get("consent") or client._consent
        self._key = options.get("idempotency_key")
        self._hold: Hold | None = None
        self._payer: Hashable = None

    async def run(self) -> AsyncStream:
        for attempts_left in reversed(range(ATTEMPTS)):
            link, lines = await self._approved_link()
            try:
                answer = await self._send(link, lines)
            except OutcomeUnknown as error:
                # A free GET that crossed the close of an idle connection is safe to repeat.
                harmless = self._hold is None and self._message.method in ("GET", "HEAD")
                crossed = link.idle_since and not isinstance(error.__cause__, TimeoutError)
                if harmless and crossed and attempts_left and not link.wire.body_taken:
                    continue
                raise
            stale = answer.refusal in _OUT_OF_DATE and self._message.method != "HEAD"
            if not stale:
                break
            if not attempts_left:
                self.withdraw()
                break
            # The app, and maybe its price, has been replaced. Only a new connection can prove how.
            answer.close()
            self._pool.drop_idle()
            if link.wire.body_taken:
                raise ConnectionFailed(
                    "the app was replaced, and a streamed body cannot be sent again; "
                    "nothing was charged"
                )
        if answer.status == 402 and answer.refusal and self._message.method != "HEAD":
            raise PaymentRefused(await answer.read())
        return answer

    def withdraw(self) -> None:
        if self._hold:
            self._hold.not_charged()
            self._hold = None

    async def _approved_link(self) -> tuple[Link, bytes]:
        """A connection whose attested price is approved, and the headers to send on it."""
        for _ in range(ATTEMPTS):
            link = await self._pool.acquire()
            try:
                offer = priced_offer(link.attestation.served, self._message, link.attestation)
                own = "authorization" in self._message.names
                authorization = b"" if own else await self._client._authorization()
                payer = payer_of(authorization, self._options.get("headers")) if offer else None
                same = offer and self._hold and offer.same_terms(self._hold.offer)
                if not (same and payer == self._payer):
                    self.withdraw()
                self._payer = payer
                unapproved = offer is not None and self._hold is None
                if not (unapproved and self._consent.ask and not self._may_be_exempt(offer)):
                    if offer and unapproved:
                        await self._approve(offer)
                    if link.wire.reusable:
                        return link, authorization + self._header_lines()
                    offer = None
            except BaseException:
                self._pool.release(link)
                raise
            self._pool.release(link)
            if offer:  # a person may take minutes, so no connection waits for the answer
                await self._approve(offer)
        raise ConnectionFailed(f"the price or the connection changed {ATTEMPTS} times in a row")

    async def _approve(self, offer: Offer) -> None:
        self._key = self._key or secrets.token_hex(16)
        call = (self._client._origin, self._message.method, self._message.target, self._key)
        try:
            self._hold = await self._consent.approve(offer, (*call, self._payer))
        except ConsentRefused:
            if not self._may_be_exempt(offer):
                raise

    def _may_be_exempt(self, offer: Offer | None) -> bool:
        """Sent with no approval, such a call is free or refused, and never charged."""
        price = offer.tool.price if offer else None
        wallet = _WALLET_PROOF in self._message.names
        return wallet and price is not None and price.free_for_wallet

    def _header_lines(self) -> bytes:
        lines = header_line("Idempotency-Key", self._key) if self._key else b""
        if self._hold:
            lines += b"X-Billing-Approved: %d credits\r\n" % self._hold.offer.credits
            if self._options.get("receipt"):
                lines += b"X-Billing-Receipt: request\r\n"
        elif _WALLET_PROOF in self._message.names:
            # Without this header, a Wasm app would take an approval from the JSON body.
            lines += b"X-Billing-Approved: 0 credits\r\n"
        return lines

    async def _send(self, link: Link, lines: bytes) -> AsyncStream:
        hold, wanted = self._hold, self._options.get("receipt")
        witness = ReceiptChecker(self._message, hold.offer) if hold and wanted else None
        timeout = self._options.get("timeout") or self._client._timeout
        try:
            head, payload = await link.wire.send(
                self._message, lines, timeout, witness.sent if witness else None
            )
        except BaseException as error:
            self._pool.release(link, reuse=False)
            if hold:
                hold.unknown()
            if not isinstance(error, WIRE_ERRORS):
                raise
            reason = f"no answer from {self._client._origin}: {describe(error)}"
            raise OutcomeUnknown(reason, self._key) from error
        outcome = Outcome(head.code, head.headers, link.attestation, self._key)
        if wanted:
            outcome.bundle = "the call was not charged"
        if stale := head.headers.get("X-Tollhouse-Refusal") in _OUT_OF_DATE:
            hold = None  # the approval stands if the next connection proves the same price
        release = functools.partial(self._pool.release, link, reuse=not stale)
        return AsyncStream(outcome, payload, release, hold, witness if hold else None, self._fetch)

    async def _fetch(self, path: str) -> Response:
        """As the payer, who may have been named by a header of this call's own."""
        headers = _credentials(self._options.get("headers"))
        return await self._client.request("GET", path, headers=headers)


def priced_offer(served: Served | None, message: Message, attestation: Attestation) -> Offer | None:
    # The gate answers HEAD and OPTIONS on a priced route itself, for nothing.
    if served is None or message.method in ("HEAD", "OPTIONS"):
        return None
    try:
        key = route_key(message.path)
        # The manager's own paths never reach an app, though a priced /{a}/{b} would match them.
        tool = None if key.startswith(RESERVED) else served.manifest.route(key).priced
    except BadPath as error:
        raise BadRequest(str(error)) from None
    return Offer(tool, tool.price.credits, attestation) if tool and tool.price else None


def payer_of(authorization: bytes, headers: Mapping[str, str] | None) -> Hashable:
    """Whom a call's tokens name. A key is one payer's: under it, another would be charged anew."""
    own = {name.lower(): value for name, value in _credentials(headers).items()}
    sent = {"authorization": authorization.decode()} | own
    return tuple((name, _subject(value)) for name, value in sent.items())


def _credentials(headers: Mapping[str, str] | None) -> dict[str, str]:
    names = ("authorization", "x-app-auth")
    return {name: value for name, value in (headers or {}).items() if name.lower() in names}


@functools.lru_cache(maxsize=64)
def _subject(credential: str) -> str:
    """The same for a renewed token. The manager verifies it; we only tell payers apart."""
    token = credential.strip().rpartition(" ")[2]
    try:
        claims = jwt.decode(token, options={"verify_signature": False})
    except (jwt.PyJWTError, ValueError):
        return token
    return repr((claims.get("iss"), claims.get("sub")))


def _bearer_line(token: str) -> bytes:
    if not (token := token.strip()).isascii() or not token.isprintable():
        raise BadRequest("the token has a character that no token has")
    return b"Authorization: Bearer %s\r\n" % token.encode()


def _check_timeout(seconds: float | None) -> None:
    """The timer starts after the request is written, which would be too late to find this out."""
    if seconds is not None and not seconds > 0:
        raise BadRequest(f"the timeout must be above 0 seconds, not {seconds}")


def _check_names(given: Mapping[str, object], known: frozenset[str]) -> None:
    """A misspelt `policy` or `consent` must not be ignored."""
    if not given.keys() <= known:
        raise TypeError(f"unexpected keyword argument {min(given.keys() - known)!r}")
