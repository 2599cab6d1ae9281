"""Receipts: the attested leaf key's signed statement of one charge."""

import dataclasses
import hashlib
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import jwt
import msgspec
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature
from cryptography.hazmat.primitives.hashes import SHA256

from tollhouse.attestation.encoding import b64u, from_b64u
from tollhouse.attestation.errors import TollhouseError

# A receipt is a compact JWS. The signed header names this type, so nothing else that the leaf
# key signs (TLS handshakes, sealed-session offers) can pass for a receipt, nor the reverse.
RECEIPT_TYPE = "tollhouse-receipt-v1"
_HEADER = b64u(msgspec.json.encode({"alg": "ES256", "typ": RECEIPT_TYPE}))
_ES256 = ec.ECDSA(SHA256())
_YEAR_9000 = 221_845_392_000
_HASH_FIELDS = ("manifest_hash", "request_hash", "response_hash")


class ReceiptError(TollhouseError):
    """The receipt or its bundle is malformed, altered or not signed by the attested key."""


@dataclass(frozen=True, slots=True)
class Receipt:
    call_id: str
    payer: str
    issuer: str
    app: str
    tool: str
    credits: int
    image_digest: str
    manifest_hash: bytes
    profile: str
    time: int
    request_hash: bytes
    response_hash: bytes
    usage: dict[str, int] | None = None  # the counts of a metered price
    framing: str | None = None  # in which the answer was read for them

    def document(self) -> dict[str, Any]:
        """The signed JSON object, with hashes in hex."""
        fields = {k: v for k, v in zip(_FIELDS, _values(self), strict=True) if v is not None}
        for name in _HASH_FIELDS:
            fields[name] = fields[name].hex()
        return fields


_FIELDS = [field.name for field in dataclasses.fields(Receipt)]
_values = attrgetter(*_FIELDS)


def request_hasher(method: str, target: str) -> "hashlib._Hash":
    """Feed it the request body. Neither a method nor a target can hold a space or a newline."""
    return hashlib.sha256(f"{method} {target}\n".encode(errors="surrogateescape"))


def response_hasher(status: int) -> "hashlib._Hash":
    """Feed it the response body, as the app encoded it."""
    return hashlib.sha256(b"%d\n" % status)


def sign_receipt(receipt: Receipt, key: ec.EllipticCurvePrivateKey) -> str:
    """RFC 7515, section 7.1. PyJWT's own encoding costs as much again as the signature."""
    signed = f"{_HEADER}.{b64u(msgspec.json.encode(receipt.document()))}"
    r, s = decode_dss_signature(key.sign(signed.encode(), _ES256))
    return f"{signed}.{b64u(r.to_bytes(32) + s.to_bytes(32))}"


def read_receipt(compact: str, key: ec.EllipticCurvePublicKey) -> Receipt:
    """The receipt, if `key` signed it. Whether to trust `key` is the caller's question."""
    try:
        from_b64u(compact.rpartition(".")[2])
        signed = jwt.api_jws.decode_complete(compact, key, algorithms=["ES256"])
    except (jwt.PyJWTError, ValueError) as error:
        raise ReceiptError(
            "the receipt was altered, or the attested key did not sign it"
        ) from error
    if (kind := signed["header"].get("typ")) != RECEIPT_TYPE:
        raise ReceiptError(f"the receipt is of type {kind!r}; this version reads {RECEIPT_TYPE!r}")
    try:
        fields = msgspec.json.decode(signed["payload"], type=dict)
        hashes = {name: bytes.fromhex(fields[name]) for name in _HASH_FIELDS}
        receipt = msgspec.convert(fields | hashes, Receipt)
    except (msgspec.DecodeError, KeyError, TypeError, ValueError) as error:
        raise ReceiptError(f"the receipt is malformed: {error}") from error
    if not 0 <= receipt.time < _YEAR_9000:
        raise ReceiptError("the receipt's time is out of range")
    return receipt
