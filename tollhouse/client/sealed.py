"""The client for an app behind a gateway that terminates TLS. It trusts one pinned key."""

import secrets
import ssl
import time
from collections.abc import Mapping
from typing import TypedDict, Unpack, cast

import aiohttp
import msgspec
from aiohttp import StreamReader

from tollhouse.attestation.encoding import b64u, from_b64u
from tollhouse.attestation.sealed import channel as sealed
from tollhouse.attestation.sealed.channel import RequestHead
from tollhouse.client.asynchronous import (
    AsyncClient,
    RequestOptions,
    Token,
    _check_names,
    payer_of,
    priced_offer,
)
from tollhouse.client.attesting import DOCUMENT_BYTES, Attestation, read_price_list
from tollhouse.client.blocking import Client
from tollhouse.client.consent import Consent, Hold
from tollhouse.client.errors import BadRequest, ConnectionFailed, OutcomeUnknown, PaymentRefused
from tollhouse.client.messages import Message, header_line
from tollhouse.client.responses import AsyncStream, Outcome
from tollhouse.client.sealed_wire import Gateway, SealedAnswer, Unproven, explain
from tollhouse.client.trust import File
from tollhouse.client.wire import WIRE_ERRORS
from tollhouse.manifest.served import Served

# The key was attested elsewhere, so offers and answers carry None in place of an attestation.
_UNATTESTED = cast(Attestation, None)
_LIFE_SECONDS = sealed.MAX_LIFE_SECONDS // 2  # which allows for as much skew in either direction
_ENVELOPE_OVERHEAD_BYTES = 64


class SealedSettings(TypedDict, total=False):
    token: Token | None
    consent: Consent
    ca: File | None  # of the gateway's certificate, in place of the system's
    voucher: Mapping[str, object] | None
    timeout: float
    max_connections: int


class AsyncSealedClient(AsyncClient):
    """AsyncClient's calls, in a sealed session. `session_key` is from `tollhouse attest`."""

    def __init__(self, url: str, session_key: str, **settings: Unpack[SealedSettings]) -> None:
        _check_names(settings, SealedSettings.__optional_keys__)
        self._adopt(url, settings.get("token"), settings.get("consent"), settings.get("timeout"))
        try:
            self._pin = from_b64u(session_key.strip())
            sealed.key_at(self._pin)
        except ValueError:
            raise BadRequest(
                "session_key must be the value that `tollhouse attest` shows"
            ) from None
        try:
            self._tls = ssl.create_default_context(cafile=settings.get("ca"))
        except OSError as error:
            why = (
                "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
            )
            raise BadRequest(f"{settings.get('ca')}: {why}") from None
        self._settings = settings
        self._connected: Gateway | None = None
        self._closed = False
        self._served: Served | None = None

    async def close(self) -> None:
        self._closed = True
        if self._connected:
            await self._connected.http.close()

    async def attest(self) -> Attestation:
        raise BadRequest("a sealed session shows no evidence: attest the app with a Client")

    async def session_key(self) -> str:
        return b64u(self._pin)

    async def open(self, method: str, path: str, **options: Unpack[RequestOptions]) -> AsyncStream:
        message = self._message(method, path, options)
        if not isinstance(message.body, bytes):
            raise BadRequest("a sealed body is sealed whole, so it must be bytes or text")
        if message.method == "HEAD" or options.get("receipt"):
            raise BadRequest("HEAD requests and receipts need an attested connection: use a Client")
        offer = priced_offer(await self._price_list(), message, _UNATTESTED)
        key, hold = options.get("idempotency_key"), None
        authorization = b"" if "authorization" in message.names else await self._authorization()
        if offer:
            key = key or secrets.token_hex(16)
            consent = options.get("consent") or self._consent
            payer = payer_of(authorization, options.get("headers"))
            call = self._origin, message.method, message.target, key, payer
            hold = await consent.approve(offer, call)
        try:
            headers = _sealed_headers(message.head + authorization, key, hold)
            timeout = options.get("timeout") or self._timeout
            answer = await self._exchange(message, headers, key, hold, timeout)
        except BaseException:
            if hold:
                hold.not_charged()  # unless it has already ended as unknown
            raise
        stream = self._stream(answer, key, hold)
        if stream.status == 402 and stream.refusal:
            raise PaymentRefused(await stream.read())
        return stream

    def _gateway(self) -> Gateway:
        if self._closed:
            raise ConnectionFailed("the client is closed")
        if self._connected is None:  # aiohttp wants to be made on the loop that will run it
            limit = self._settings.get("max_connections", 100)
            connector = aiohttp.TCPConnector(ssl=self._tls, limit=limit)
            http = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
            voucher = self._settings.get("voucher")
            self._connected = Gateway(http, f"https://{self._origin}", self._pin, voucher)
        return self._connected

    async def _price_list(self) -> Served:
        """Only the pinned key's holder can seal it, and that key changes when it does."""
        if self._served is None:
            message = Message(self._origin, "GET", "/__privasys/manifest")
            try:
                answer = await self._exchange(message, {}, None, None, self._timeout)
                response = await self._stream(answer, None, None).read(DOCUMENT_BYTES)
            except OutcomeUnknown as error:
                raise ConnectionFailed(f"the price list could not be had: {error}") from error
            if not response.ok:
                raise ConnectionFailed(f"the price list could not be had: {response.error}")
            served = read_price_list(response.body)
            if "sealed_billing" not in served.document:
                raise ConnectionFailed(f"{self._origin} does not announce sealed billing")
            self._served = served
        return self._served

    async def _exchange(
        self,
        message: Message,
        headers: dict[str, str],
        key: str | None,
        hold: Hold | None,
        timeout: float,
    ) -> SealedAnswer:
        """Sends the request, and once more, where that is safe, if its session has ended."""
        gateway, body = self._gateway(), cast(bytes, message.body)
        request_id = b64u(secrets.token_bytes(sealed.ID_BYTES))
        head = RequestHead(request_id, int(time.time()) + _LIFE_SECONDS, headers)
        _check_size(message.method, head, body)
        # The enclave takes a paid call's id once, but not that of one that a wallet made free.
        repeatable = "x-privasys-wallet-proof" not in headers if hold else message.method == "GET"
        session = await gateway.session()
        request = message.method, message.target, head, body, timeout
        try:
            try:
                return await gateway.send(session, *request)
            except Unproven as error:
                if error.status != 401 or not repeatable:
                    raise
            answer = await gateway.send(await gateway.session(), *request)
            # Only the app's own answer proves that the first copy never ran, and never will.
            if hold and (code := answer.headers.get("X-Tollhouse-Refusal")):
                answer.close()
                raise Unproven(f"an unsealed 401 came instead, and the repeat was refused ({code})")
            if hold and "Idempotent-Replayed" in answer.headers:
                hold.unknown()  # its fee may be the first copy's, and not an earlier call's
        except BaseException as error:
            if hold:
                hold.unknown()
            if not isinstance(error, (*WIRE_ERRORS, ConnectionFailed)):
                raise
            reason = f"no sealed answer from {self._origin}: {explain(error)}"
            raise OutcomeUnknown(reason, key) from error
        return answer

    def _stream(self, answer: SealedAnswer, key: str | None, hold: Hold | None) -> AsyncStream:
        outcome = Outcome(answer.status, answer.headers, _UNATTESTED, key)
        body = cast(StreamReader, answer)  # only `readany` is asked of it
        return AsyncStream(
            outcome, body, answer.close, hold, None, lambda p: self.request("GET", p)
        )


class SealedClient(Client):
    """AsyncSealedClient's methods, blocking. Threads may share one."""

    def __init__(self, url: str, session_key: str, **settings: Unpack[SealedSettings]) -> None:
        self._drive(AsyncSealedClient(url, session_key, **settings))


def _sealed_headers(lines: bytes, key: str | None, hold: Hold | None) -> dict[str, str]:
    if key:
        lines += header_line("Idempotency-Key", key)
    if hold:
        lines += b"X-Billing-Approved: %d credits\r\n" % hold.offer.credits
    fields = (line.partition(": ") for line in lines.decode("latin-1").split("\r\n")[1:-1])
    return {name.lower(): value for name, _, value in fields}


def _check_size(method: str, head: RequestHead, body: bytes) -> None:
    """The enclave's refusal of a request that it cannot open would leave the outcome in doubt."""
    head_bytes = len(msgspec.json.encode(head))
    if head_bytes > sealed.MAX_HEAD_BYTES:
        raise BadRequest(f"sealed headers may take {sealed.MAX_HEAD_BYTES} bytes")
    if head_bytes + len(body) + _ENVELOPE_OVERHEAD_BYTES > sealed.MAX_ENVELOPE_BYTES:
        raise BadRequest(f"a sealed request may take {sealed.MAX_ENVELOPE_BYTES} bytes")
    if body and method == "GET":
        raise BadRequest("a sealed GET can have no body")
