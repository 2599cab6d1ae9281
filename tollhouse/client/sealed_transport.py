"""The transport of a sealed session: what can be sealed, and when it may be sent again."""

import secrets
import time

import msgspec

from tollhouse.attestation.encoding import b64u
from tollhouse.attestation.sealed import channel as sealed
from tollhouse.attestation.sealed.channel import RequestHead
from tollhouse.client.attesting import DOCUMENT_BYTES, read_price_list
from tollhouse.client.errors import BadRequest, ConnectionFailed
from tollhouse.client.faults import describe
from tollhouse.client.gateway import Gateway, SealedAnswer, Unproven
from tollhouse.client.messages import WALLET_PROOF, Message, Origin
from tollhouse.client.responses import Outcome, Response
from tollhouse.client.transport import AnswerHead, Request, read_all
from tollhouse.manifest.served import Served
from tollhouse.wire.charges import STORE_HEADER

_LIFE_SECONDS = sealed.MAX_LIFE_SECONDS // 2  # which allows for as much skew in either direction
_ENVELOPE_OVERHEAD_BYTES = 64


class SealedLease:
    attestation = None  # the pinned key was attested elsewhere

    def __init__(self, gateway: Gateway, served: Served | None, store: str = "") -> None:
        self.store = store
        self.served = served
        self._gateway = gateway
        self._answer: SealedAnswer | None = None

    async def prepare(self, request: Request) -> bool:
        request_id = b64u(secrets.token_bytes(sealed.ID_BYTES))
        self._head = RequestHead(request_id, int(time.time()) + _LIFE_SECONDS, _headers(request))
        self._body = _whole_body(request.message)
        _check_size(self._head, self._body)
        self._session = await self._gateway.session()
        return True

    async def send(self, request: Request) -> AnswerHead:
        """Sends the request, and once more, where that is safe, if its session has ended."""
        message = request.message
        # The enclave takes a paid call's id once, but not that of one that a wallet made free.
        repeatable = WALLET_PROOF not in message.names if request.paid else message.method == "GET"
        try:
            return await self._send_once(request)
        except Unproven as error:
            if error.status != 401 or not repeatable:
                raise
        try:
            self._session = await self._gateway.session()
        except ConnectionFailed as error:  # which would say that the app never got the request
            raise Unproven(str(error)) from error
        head = await self._send_once(request)
        # Only the app's own answer proves that the first copy never ran, and never will.
        if request.paid and (code := head.headers.get("X-Tollhouse-Refusal")):
            raise Unproven(f"an unsealed 401 came instead, and the repeat was refused ({code})")
        head.repeated = True
        return head

    async def read(self) -> bytes:
        if self._answer is None:
            raise RuntimeError("no request has been sent")
        return await self._answer.read()

    def release(self) -> None:
        if self._answer:
            self._answer.close()

    async def _send_once(self, request: Request) -> AnswerHead:
        message = request.message
        self._answer = await self._gateway.send(
            self._session, message.method, message.target, self._head, self._body, request.timeout
        )
        return AnswerHead(self._answer.status, self._answer.headers, self._answer.trailers)


class SealedTransport:
    def __init__(self, origin: Origin, gateway: Gateway, timeout: float) -> None:
        self._origin = origin
        self._gateway = gateway
        self._timeout = timeout
        self._served: Served | None = None
        self._store = ""  # the pinned key is one process's, so every call goes to this one

    def check(self, message: Message, wants_receipt: bool) -> None:
        if _whole_body(message) and message.method == "GET":
            raise BadRequest("a sealed GET can have no body")
        if message.method == "HEAD" or wants_receipt:
            raise BadRequest("HEAD requests and receipts need an attested connection: use a Client")

    async def acquire(self) -> SealedLease:
        self._served = self._served or await self._price_list()
        return SealedLease(self._gateway, self._served, self._store)

    async def close(self) -> None:
        await self._gateway.close()

    async def _price_list(self) -> Served:
        """Only the pinned key's holder can seal it, and that key changes when it does."""
        request = Request(Message(self._origin, "GET", "/__privasys/manifest"), self._timeout)
        lease = SealedLease(self._gateway, None)
        try:
            await lease.prepare(request)
            head = await lease.send(request)
            body = await read_all(lease.read, DOCUMENT_BYTES)
        except OSError as error:
            raise ConnectionFailed(f"the price list could not be had: {describe(error)}") from error
        finally:
            lease.release()
        response = Response(Outcome(head.status, head.headers, None, None), body)
        if not response.ok:
            raise ConnectionFailed(f"the price list could not be had: {response.error}")
        served = read_price_list(body)
        if "sealed_billing" not in served.document:
            raise ConnectionFailed(f"{self._origin} does not announce sealed billing")
        self._store = head.headers.get(STORE_HEADER, "")
        return served


def _whole_body(message: Message) -> bytes:
    if not isinstance(message.body, bytes):
        raise BadRequest("a sealed body is sealed whole, so it must be bytes or text")
    return message.body


def _headers(request: Request) -> dict[str, str]:
    lines = (request.message.head + request.lines).decode("latin-1").split("\r\n")[1:-1]
    return {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}


def _check_size(head: RequestHead, body: bytes) -> None:
    """The enclave's refusal of a request that it cannot open would leave the outcome in doubt."""
    head_bytes = len(msgspec.json.encode(head))
    if head_bytes > sealed.MAX_HEAD_BYTES:
        raise BadRequest(f"sealed headers may take {sealed.MAX_HEAD_BYTES} bytes")
    if head_bytes + len(body) + _ENVELOPE_OVERHEAD_BYTES > sealed.MAX_ENVELOPE_BYTES:
        raise BadRequest(f"a sealed request may take {sealed.MAX_ENVELOPE_BYTES} bytes")
