"""A priced call with an Idempotency-Key is dispatched and charged at most once.

The store gets a hash of payer and key, and the answer encrypted under a key derived from both. So
what is on disk is of no use without the caller's key.
"""

import hashlib
import os
import re

import msgspec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from tollhouse.proxy.exchange import CallerGone, Refusal, Reply, ReplyFilter, Request
from tollhouse.proxy.fees.keys import Holder, KeyEnding
from tollhouse.proxy.fees.ring import Fee
from tollhouse.proxy.fees.store import FeeStore
from tollhouse.proxy.headers import Headers
from tollhouse.proxy.receipts import Receipting
from tollhouse.proxy.request_hash import RequestHash
from tollhouse.proxy.settings import Limits

_KEY = re.compile(rb"[ -~]{1,255}")
_NONCE_BYTES = 12


class _Kept(msgspec.Struct, array_like=True):
    """Part of the fee store's format."""

    fee: Fee
    manifest_hash: bytes
    status: int
    reason: bytes
    headers: list[tuple[bytes, bytes]]
    body: bytes


class KeyedCall(ReplyFilter):
    """Copies the answer on its way out, and goes on copying if the caller has left."""

    def __init__(
        self,
        inner: Reply,
        request: Request,
        request_hash: RequestHash,
        fee: Fee,
        key: bytes,
        limits: Limits,
    ) -> None:
        super().__init__(inner)
        if not _KEY.fullmatch(key):
            message = "Idempotency-Key must be 1 to 255 printable ASCII characters"
            raise Refusal(400, "bad_idempotency_key", message)
        secret = hashlib.sha512(b"tollhouse key\0%b\0%b" % (fee.caller_sub.encode(), key)).digest()
        self._id, self._secret = secret[:32], secret[32:]
        self._peer = request.peer
        self._request_hash = request_hash
        self._hashed_at_claim = request_hash.digest is not None
        self._fee = fee
        self._room = limits.stored_answer_bytes
        self._head: tuple[int, bytes, list[tuple[bytes, bytes]]] = (0, b"", [])
        self._pieces: list[bytes] = []
        self._whole = False
        self._absent = False

    async def claim_or_replay(self, store: FeeStore, receipting: Receipting | None) -> bool:
        """True if this call now holds the key. Otherwise it is a repeat, and has been answered."""
        self._peer.run_on = True
        holder = await store.claim_key(self._id, Holder(self._fee.call_id, self._fingerprint()))
        if holder is None:
            return True
        self._peer.run_on = False
        self._peer.record.call_id = holder.call_id
        if holder.request is not None:
            await self._request_hash.finish()
            if holder.request != self._fingerprint():
                message = "this Idempotency-Key was used for another request"
                raise Refusal(422, "idempotency_mismatch", message)
        if holder.request is None or holder.answer is None:
            raise Refusal(
                409,
                "idempotency_conflict",
                "the call with this Idempotency-Key is still running, or its answer was not kept",
                [(b"X-Billing-Call-Id", holder.call_id.encode())],
                details={"call_id": holder.call_id},
            )
        nonce, sealed = holder.answer[:_NONCE_BYTES], holder.answer[_NONCE_BYTES:]
        plain = AESGCM(self._secret).decrypt(nonce, sealed, holder.call_id.encode())
        kept = msgspec.msgpack.decode(plain, type=_Kept)
        if receipting:
            receipting.replay(kept.fee, kept.manifest_hash)
        headers = [*kept.headers, (b"Idempotent-Replayed", b"true")]
        await self._inner.send(kept.status, headers, kept.body, False, kept.reason)
        return False

    def _fingerprint(self) -> bytes | None:
        if self._request_hash.digest is None:
            return None
        request = self._request_hash.digest + self._fee.app.encode()
        return hashlib.blake2b(request, key=self._secret, digest_size=16).digest()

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

    async def write(self, piece: bytes, more: bool) -> None:
        self._copy(piece, more)
        if not self._absent:
            try:
                await self._inner.write(piece, more)
            except CallerGone:
                self._absent = True
        self._stop_when_pointless()

    def _copy(self, piece: bytes, more: bool) -> None:
        self._room -= len(piece)
        if self._room >= 0:
            self._pieces.append(piece)
            self._whole = not more
        else:
            self._pieces.clear()

    def _stop_when_pointless(self) -> None:
        """Once the head is out, hanging up cancels the call, as it does without a key."""
        if self.started:
            self._peer.run_on = False
        if self._absent and (self.started or self._room < 0):
            raise CallerGone

    def ending(self, earned: bool, freed: bool, manifest_hash: bytes) -> KeyEnding:
        fingerprint = self._fingerprint()
        call_id = self._fee.call_id
        answer = None
        if earned and self._whole and fingerprint:
            kept = _Kept(self._fee, manifest_hash, *self._head, b"".join(self._pieces))
            nonce = os.urandom(_NONCE_BYTES)
            plain = msgspec.msgpack.encode(kept)
            answer = nonce + AESGCM(self._secret).encrypt(nonce, plain, call_id.encode())
        return KeyEnding(
            self._id,
            call_id,
            freed,
            late_request=None if self._hashed_at_claim else fingerprint,
            answer=answer,
            fee_if_kept=self._fee if answer and not self.started else None,
        )
