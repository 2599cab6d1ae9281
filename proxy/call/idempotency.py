"""A priced call with an Idempotency-Key is dispatched and charged at most once.

The store gets a hash of payer and key, and the answer encrypted under a key derived from both. So
what is on disk is of no use without the caller's key.
"""

import hashlib
from typing import Final

import msgspec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from tollhouse.proxy.call.request_hash import RequestHash
from tollhouse.proxy.core.caller import may_see
from tollhouse.proxy.core.errors import CallerGone, Refusal
from tollhouse.proxy.core.exchange import Reply, ReplyFilter, Request
from tollhouse.proxy.core.hub import KeyStore
from tollhouse.proxy.core.memory_budget import count_buffered
from tollhouse.proxy.core.messages import CLOSED, Claim, Fee, Kept, KeyEnding, KeyHolder, KeyName
from tollhouse.proxy.core.randomness import random_pieces
from tollhouse.proxy.core.together import Together
from tollhouse.proxy.rules.charge import KeyFate
from tollhouse.wire.headers import Headers
from tollhouse.wire.keys import read_series

_PRINTABLE: Final = bytes(range(ord(" "), ord("~") + 1))
_NONCE_BYTES: Final = 12
_nonces: Final = random_pieces(_NONCE_BYTES)
_APP_OF_CLOSED_KEYS = "?"  # they share the store as one more app, so that they crowd out no call


def is_key(sent: bytes) -> bool:
    return 0 < len(sent) <= 255 and not sent.translate(None, _PRINTABLE)


def refuse_several_keys(request: Request) -> None:
    """Joined they would be another key, and each alone would be said not to be charged."""
    if len(request.header_values(b"idempotency-key")) > 1:
        raise Refusal(400, "bad_idempotency_key", "Idempotency-Key may be sent only once")


class Key:
    """One payer's key, as it is used on one app.

    It is the same under all of the payer's API keys, so that a retry with a new one is not charged.
    """

    def __init__(self, sent: bytes, payer: str, app: str, api_key: str | None = None) -> None:
        in_series = read_series(sent)
        if not (in_series or is_key(sent)):
            message = "Idempotency-Key must be 1 to 255 printable ASCII characters"
            raise Refusal(400, "bad_idempotency_key", message)
        secret = hashlib.sha512(b"tollhouse key\0%b\0%b" % (payer.encode(), sent)).digest()
        self.name, self._secret = KeyName(secret[:32]), secret[32:]
        if in_series:
            series = hashlib.sha256(b"tollhouse series\0%b\0%b" % (payer.encode(), in_series[0]))
            self.name.series, self.name.number = series.digest(), in_series[1]
        self._app = app
        self._payer = payer
        self._api_key = api_key

    def claim_by(self, call_id: str, request_hash: RequestHash) -> Claim:
        return Claim(self.name, call_id, self.fingerprint(request_hash), self._app, self._payer)

    def closing_claim(self) -> Claim:
        return Claim(self.name, CLOSED, None, _APP_OF_CLOSED_KEYS, self._payer)

    def fingerprint(self, request_hash: RequestHash) -> bytes | None:
        if request_hash.digest is None:
            return None
        request = request_hash.digest + self._app.encode()
        return hashlib.blake2b(request, key=self._secret, digest_size=16).digest()

    def seal(self, kept: Kept) -> bytes:
        nonce, plain = next(_nonces), msgspec.msgpack.encode(kept)
        return nonce + AESGCM(self._secret).encrypt(nonce, plain, kept.fee.call_id.encode())

    def unseal(self, call_id: str, answer: bytes) -> Kept:
        nonce, sealed = answer[:_NONCE_BYTES], answer[_NONCE_BYTES:]
        plain = AESGCM(self._secret).decrypt(nonce, sealed, call_id.encode())
        return msgspec.msgpack.decode(plain, type=Kept)

    async def kept_for_repeat(self, holder: KeyHolder, request_hash: RequestHash) -> Kept:
        """The answer of the call that holds this key. Raises the 409 or 422."""
        if holder.request is not None:
            await request_hash.finish()
            if holder.request != self.fingerprint(request_hash):
                message = "this Idempotency-Key was used for another request"
                raise Refusal(422, "idempotency_mismatch", message)
            if holder.answer is not None:
                kept = self.unseal(holder.call_id, holder.answer)
                if may_see(self._api_key, kept.fee.api_key):
                    return kept
                message = "the call with this Idempotency-Key was not paid for with this API key"
                raise Refusal(409, "idempotency_conflict", message)
        if holder.call_id == CLOSED:
            message = "this Idempotency-Key was confirmed as not charged: call with a new one"
            raise Refusal(409, "idempotency_closed", message)
        if not holder.call_id:
            message = "the call with this Idempotency-Key was answered, and its key released"
            raise Refusal(409, "idempotency_conflict", message)
        raise Refusal(
            409,
            "idempotency_conflict",
            "the call with this Idempotency-Key is still running, or its answer was not kept",
            [(b"X-Billing-Call-Id", holder.call_id.encode())],
            details={"call_id": holder.call_id},
        )


class KeyedCall(ReplyFilter):
    """Copies the answer on its way out, and goes on copying if the caller has left."""

    def __init__(
        self,
        inner: Reply,
        request: Request,
        key: Key,
        call_id: str,
        request_hash: RequestHash,
        most_bytes: int,
    ) -> None:
        super().__init__(inner)
        self._request = request
        self._context = request.context
        self._key = key
        self._request_hash = request_hash
        self._claim = key.claim_by(call_id, request_hash)
        self._room = most_bytes
        self._head: tuple[int, bytes, list[tuple[bytes, bytes]]] = (0, b"", [])
        self._pieces: list[bytes] = []
        self._whole = False
        self._absent = False

    async def claim(self, new_keys: Together[Claim, bool], store: KeyStore) -> KeyHolder | None:
        """The call that already holds the key, or None if this one now does."""
        self._context.outlives_caller = True
        holder = None if await new_keys.ask(self._claim) else await store.claim_key(self._claim)
        self._context.outlives_caller = holder is None
        return holder

    async def send(
        self, status: int, headers: Headers, body: bytes, more: bool = False, reason: bytes = b""
    ) -> None:
        self._head = status, reason, list(headers)
        self._copy(body, more)
        try:
            await self._inner.send(status, headers, body, more, reason)
        except CallerGone:
            self._absent = True
        self._stop_when_pointless()

    async def write(self, piece: bytes, more: bool, trailers: Headers = ()) -> None:
        self._copy(piece, more)
        if trailers:  # a repeat gets the answer whole, and so these in its head
            headers = self._head[2]
            headers[:] = [*(header for header in headers if header[0] != b"Trailer"), *trailers]
        if not self._absent:
            try:
                await self._inner.write(piece, more, trailers)
            except CallerGone:
                self._absent = True
        self._stop_when_pointless()

    def _copy(self, piece: bytes, more: bool) -> None:
        self._room -= len(piece)
        if more and self._room >= 0:
            try:
                count_buffered(self._request, len(piece))
            except Refusal:  # the caller still gets the answer; only a repeat does not
                self._room = -1
        if self._room >= 0:
            self._pieces.append(piece)
            self._whole = not more
        else:
            self._pieces.clear()

    def _stop_when_pointless(self) -> None:
        """Once the head is out, hanging up cancels the call, as it does without a key."""
        if self.started:
            self._context.outlives_caller = False
        if self._absent and (self.started or self._room < 0):
            raise CallerGone

    @property
    def copied(self) -> bool:
        """Whether a repeat could be recognised, and given the whole answer."""
        return self._whole and self._request_hash.digest is not None

    @property
    def copied_bytes(self) -> int:
        return sum(map(len, self._pieces))

    def ending(self, fate: KeyFate, fee: Fee, manifest_hash: bytes) -> KeyEnding:
        answer = None
        if fate is KeyFate.REPLAYS or fate is KeyFate.OWED:
            kept = Kept(fee, manifest_hash, *self._head, b"".join(self._pieces))
            if (price := self._context.price) and price.max:
                kept.approval = price.text
            answer = self._key.seal(kept)
        self._pieces.clear()
        late_request = None if self._claim.request else self._key.fingerprint(self._request_hash)
        return KeyEnding(self._claim, fate is KeyFate.FREED, late_request, answer, fee.credits)
