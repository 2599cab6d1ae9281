"""Signs a receipt for a paid call that asks for one, and tells a stream's payer afterwards."""

import hashlib

import msgspec

from tollhouse.attestation.receipts import Receipt, response_hasher, sign_receipt
from tollhouse.manifest.metering.events import Framing, framing_of
from tollhouse.proxy.call.relay import HELD_BYTES
from tollhouse.proxy.call.request_hash import RequestHash, as_sent
from tollhouse.proxy.core.caller import Caller, may_see
from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.core.exchange import Reply, ReplyFilter, Request, send_json
from tollhouse.proxy.core.hub import KeyStore
from tollhouse.proxy.core.memory_budget import count_buffered
from tollhouse.proxy.core.messages import Fee
from tollhouse.proxy.fees.recorder import FeeRecorder
from tollhouse.wire.headers import Headers, media_of, states_at_most


def _name(kind: str, payer: str, call_id: str) -> bytes:
    return hashlib.sha256(f"{kind} {call_id} {payer}".encode(errors="replace")).digest()


def _keep(kind: str, content: bytes, fee: Fee, recorder: FeeRecorder) -> None:
    name = _name(kind, fee.caller_sub, fee.call_id)
    if fee.api_key:
        content = b"%b\n%b" % (fee.api_key.encode(), content)  # which has no line break itself
    recorder.keep_receipt(fee, name, content)


def keep_charge(fee: Fee, recorder: FeeRecorder) -> None:
    """For a caller who hangs up before the trailers, or cannot read them."""
    _keep(
        "charge", msgspec.json.encode({"credits": fee.credits, "usage": fee.usage}), fee, recorder
    )


class Receipting(ReplyFilter):
    """Hashes a 2xx answer on its way out. For a stream that was cut, that is the part sent."""

    def __init__(
        self,
        inner: Reply,
        request: Request,
        request_hash: RequestHash,
        fee: Fee,
        manifest_hash: bytes,
    ) -> None:
        super().__init__(inner)
        self._request = request
        self._fee = fee
        self._manifest_hash = manifest_hash
        self._leaf = request.peer.leaf
        self._request_hash = as_sent(request, request_hash)
        self._hasher = response_hasher(0)
        self._held: tuple[int, Headers, bytearray, bytes] | None = None
        self._framing: Framing | None = None
        self._sent = False

    async def send(
        self, status: int, headers: Headers, body: bytes, more: bool = False, reason: bytes = b""
    ) -> None:
        if 200 <= status < 300:
            if more and states_at_most(headers, HELD_BYTES):
                count_buffered(self._request, len(body))
                self._held = status, headers, bytearray(body), reason
                return
            self._hasher = response_hasher(status)
            if self._fee.usage is not None:
                self._framing = framing_of(media_of(headers)[0])
            self._hasher.update(body)
            if not more and (receipt := self._sign()):
                headers = [*headers, (b"X-Billing-Receipt", receipt)]
                self._sent = True
        await self._inner.send(status, headers, body, more, reason)

    async def write(self, piece: bytes, more: bool, trailers: Headers = ()) -> None:
        if self._held is None:
            self._hasher.update(piece)
            await self._inner.write(piece, more, trailers)
            return
        status, headers, body, reason = self._held
        count_buffered(self._request, len(piece))
        body += piece
        if not more:
            await self.send(status, headers, bytes(body), False, reason)

    def keep_if_unsent(self, recorder: FeeRecorder) -> None:
        if self.started and not self._sent and (receipt := self._sign()):
            _keep("receipt", receipt, self._fee, recorder)

    def _sign(self) -> bytes | None:
        if self._request_hash.digest is None or not self._fee.credits:
            return None
        fee = self._fee
        receipt = Receipt(
            call_id=fee.call_id,
            payer=fee.caller_sub,
            issuer=fee.issuer,
            app=fee.app,
            tool=fee.function,
            credits=fee.credits,
            image_digest=fee.image_digest,
            manifest_hash=self._manifest_hash,
            profile=self._leaf.profile,
            time=int(fee.time.timestamp()),
            request_hash=self._request_hash.digest,
            response_hash=self._hasher.digest(),
            usage=fee.usage,
            framing=self._framing,
        )
        return sign_receipt(receipt, self._leaf.key).encode()


async def kept_for(store: KeyStore, kind: str, caller: Caller, call_id: str) -> bytes | None:
    if caller.payer is None or " " in call_id:  # which could pass for the start of a subject
        return None
    kept = await store.fetch_kept(_name(kind, caller.payer, call_id), call_id)
    paid_by, _, content = (kept or b"").rpartition(b"\n")
    return content if may_see(caller.api_key, paid_by.decode()) else None


async def serve_receipt(call_id: str, caller: Caller, store: KeyStore, reply: Reply) -> None:
    if not (receipt := await kept_for(store, "receipt", caller, call_id)):
        raise Refusal(404, "no_receipt", "no receipt for that call is kept for this caller")
    await send_json(reply, {"receipt": receipt.decode()})


async def serve_charge(call_id: str, caller: Caller, store: KeyStore, reply: Reply) -> None:
    if not (charge := await kept_for(store, "charge", caller, call_id)):
        raise Refusal(404, "no_charge", "no charge for that call is kept for this caller")
    await send_json(reply, msgspec.Raw(charge))
