"""Opens sessions, and serves the signed session key that a client pins."""

import math
import os
import time

import msgspec

from tollhouse.attestation.encoding import b64u, from_b64u, sha256
from tollhouse.attestation.sealed.channel import ID_BYTES, SessionKeys, key_at
from tollhouse.attestation.sealed.session_key import sign_session_key
from tollhouse.attestation.sealed.voucher import (
    INVALID,
    UnknownSigner,
    Voucher,
    VoucherError,
    read_voucher,
    workload_digest,
)
from tollhouse.proxy.core.errors import Refusal, method_not_allowed, retry_after
from tollhouse.proxy.core.exchange import Reply, Request, send_json
from tollhouse.proxy.core.hub import RateLimiter, Sessions
from tollhouse.proxy.core.messages import Session
from tollhouse.proxy.protocols.sealed.hosts import Host
from tollhouse.tokens.identity import is_subject
from tollhouse.tokens.signatures import KeySet
from tollhouse.wire.headers import JSON, NO_STORE
from tollhouse.wire.sizes import KIB

_BODY_BYTES = 16 * KIB
_VOUCHERS_A_MINUTE = 6
_REJECTION = b"X-Privasys-EncAuth-Reject"


class _Ask(msgspec.Struct):
    sdk_pub: str
    encauth: object = None


class _Opened(msgspec.Struct, omit_defaults=True):
    session_id: str
    enc_pub: str
    expires_at: int
    sub: str | None = None
    encauth_reject: str | None = None


async def serve_session_key(host: Host, request: Request, reply: Reply) -> None:
    if request.method not in ("GET", "HEAD"):
        raise method_not_allowed("GET", "HEAD")
    digest, manifest_hash = host.workload.digest, host.workload.manifest_hash
    leaf_key = request.peer.leaf.key
    await send_json(reply, sign_session_key(host.point, digest, manifest_hash, leaf_key))


class Bootstrap:
    def __init__(
        self, table: Sessions, issuer: KeySet, limiter: RateLimiter, idle_seconds: float
    ) -> None:
        self._table = table
        self._issuer = issuer
        self._limiter = limiter
        self._idle_seconds = idle_seconds

    async def serve(self, host: Host, request: Request, reply: Reply) -> None:
        if request.method != "POST":
            raise method_not_allowed("POST")
        try:
            ask = msgspec.json.decode(await request.read(_BODY_BYTES), type=_Ask)
            theirs = key_at(from_b64u(ask.sdk_pub))
        except (ValueError, RecursionError):
            message = 'send JSON whose "sdk_pub" is an uncompressed P-256 point in base64url'
            raise Refusal(400, "bad_bootstrap", message) from None

        headers = [JSON, NO_STORE]
        subject, not_after, rejected = None, math.inf, None
        if ask.encauth is not None:
            try:
                voucher = await self._vouched(ask.encauth, host)
                subject, not_after = voucher.subject, voucher.not_after
            except VoucherError as error:
                rejected = error.reason
                headers.append((b"X-Privasys-Reason", rejected.encode()))
                headers.append((_REJECTION, str(error).encode()))

        while True:
            raw_id = os.urandom(ID_BYTES)
            if (keys := SessionKeys.agree(host.key, theirs, raw_id)).usable:
                break
        session_id = b64u(raw_id)
        await self._table.add(
            session_id, Session(keys, host.terms, subject, not_after), request.owner
        )
        expires = int(min(time.time() + self._idle_seconds, not_after))
        opened = _Opened(session_id, b64u(host.point), expires, subject, rejected)
        await reply.send(200, headers, msgspec.json.encode(opened) + b"\n")

    async def _vouched(self, document: object, host: Host) -> Voucher:
        try:
            voucher = read_voucher(document, self._issuer.keys_for("ES256"))
        except UnknownSigner:
            await self._issuer.refresh()
            voucher = read_voucher(document, self._issuer.keys_for("ES256"))
        # Only signed vouchers count, or a forged one could use up someone else's attempts.
        client = "voucher sid", sha256(voucher.sid.encode()).hex()
        if not await self._limiter.allow(client, _VOUCHERS_A_MINUTE / 60, _VOUCHERS_A_MINUTE):
            headers = [(_REJECTION, b"rate-limited"), *retry_after(60 // _VOUCHERS_A_MINUTE)]
            raise Refusal(429, "rate_limited", "this voucher has been used too often", headers)
        voucher.check(host.point, workload_digest(host.workload), time.time())
        if not is_subject(voucher.subject):
            raise VoucherError(INVALID, "the voucher's subject cannot name an account")
        return voucher
