"""Receipts: the attested leaf key's signed statement of one charge."""

import hashlib
from dataclasses import dataclass
from typing import Any

import jwt
import msgspec
from cryptography.hazmat.primitives.asymmetric import ec

from tollhouse.attestation.encoding import from_b64u
from tollhouse.attestation.errors import TollhouseError

# A receipt is a compact JWS. The signed header names this type, so nothing else that the leaf
# key signs (TLS handshakes, sealed-session offers) can pass for a receipt, nor the reverse.
RECEIPT_TYPE = "tollhouse-receipt-v1"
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
        fields = {k: v for k, v in msgspec.to_builtins(self).items() if v is not None}
        return fields | {name: getattr(self, name).hex() for name in _HASH_FIELDS}


def request_hasher(method: str, target: str) -> "hashlib._Hash":
    """Feed it the request body. Neither a method nor a target can hold a space or a newline."""
    return hashlib.sha256(f"{method} {target}\n".encode(errors="surrogateescape"))


def response_hasher(status: int) -> "hashlib._Hash":
    """Feed it the response body, as the app encoded it."""
    return hashlib.sha256(b"%d\n" % status)


def sign_receipt(receipt: Receipt, key: ec.EllipticCurvePrivateKey) -> str:
    payload = msgspec.json.encode(receipt.document())
    return jwt.api_jws.encode(payload, key, "ES256", headers={"typ": RECEIPT_TYPE})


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
