"""A receipt with all that is needed to check it offline, years later.

Whoever has the CA's key can issue another leaf for the attested key, saying anything, so what ran
is read only from the evidence and from what that key signed. A bundle holds certificates only where
the policy needs the CA to say whose VM this was.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import msgspec
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_der_public_key
from msgspec import Struct

from tollhouse.attestation import binding
from tollhouse.attestation.certificates import UNREADABLE, parsed
from tollhouse.attestation.collateral import issued_at
from tollhouse.attestation.encoding import sha256, spki
from tollhouse.attestation.files import read_text
from tollhouse.attestation.receipts import (
    Receipt,
    ReceiptError,
    read_receipt,
    request_hasher,
    response_hasher,
)
from tollhouse.attestation.report import Claims, Report
from tollhouse.attestation.verify import Presented, Trust, conclude

VERSION = 1
MOST_BYTES = 128 * 1024 * 1024
# A replayed answer's receipt is up to a day older than the connection that brought it.
REPLAY_SECONDS = 25 * 3600


class Session(Struct, frozen=True, forbid_unknown_fields=True):
    """How evidence was bound to a key. The exporter value opens nothing of the TLS session."""

    key: bytes  # DER SubjectPublicKeyInfo
    context: bytes
    exported: bytes
    proof: tuple[bytes, ...] | None  # None: the evidence was not batched

    @property
    def mode(self) -> Literal["challenge", "batched"]:
        return "challenge" if self.proof is None else "batched"

    def report_data(self) -> bytes:
        value = binding.challenge_data(sha256(self.key), self.context, self.exported)
        return value if self.proof is None else binding.proven_data(value, self.proof)


class Exchange(Struct, frozen=True, forbid_unknown_fields=True):
    method: str
    target: str
    request_body: bytes
    status: int
    response_body: bytes


class Bundle(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    receipt: str
    session: Session
    evidence: bytes
    collateral: bytes | None
    manifest: bytes
    exchange: Exchange | None  # None: too large to keep, or withheld; the receipt has its hashes
    # Each only if the caller's policy needed it.
    chain: bytes | None = None  # PEM, the leaf first
    boot_log: bytes | None = None
    release: bytes | None = None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Only its owner may read the file, since it holds the request and the answer."""
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            if Path(path).is_file():  # one that existed has kept its mode
                os.fchmod(file.fileno(), 0o600)
            file.write(self.to_json())

    def to_json(self) -> bytes:
        fields = msgspec.to_builtins(self)
        document = {"version": VERSION, **fields, "sha256": _checksum(fields)}
        return msgspec.json.format(msgspec.json.encode(document)) + b"\n"

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        try:
            text = read_text(Path(path), ReceiptError, MOST_BYTES)
            document = msgspec.json.decode(text, type=dict[str, Any])
            if (version := document.pop("version", None)) != VERSION:
                raise ReceiptError(
                    f"{path}: its version is {version!r}; this program reads {VERSION}"
                )
            checksum = document.pop("sha256", None)
            bundle = msgspec.convert(document, cls)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ReceiptError(f"{path}: not a receipt bundle: {error}") from error
        # Signatures guard all that matters. This also catches damage to bytes that none covers,
        # such as a quote's padding.
        if checksum != _checksum(document):
            raise ReceiptError(f"{path}: the bundle was altered or damaged")
        return bundle


@dataclass(frozen=True, slots=True)
class Proven:
    receipt: Receipt
    report: Report


def prove(bundle: Bundle, trust: Trust) -> Proven:
    """Checks a bundle as of the time of the call. Raises ReceiptError or VerificationError."""
    receipt = read_receipt(bundle.receipt, _public_key(bundle.session.key))
    if len(bundle.session.context) != binding.CONTEXT_BYTES:
        raise ReceiptError("the bundle's context has the wrong length")
    if bundle.exchange is not None:
        _check_exchange(bundle.exchange, receipt)
    session, chain = bundle.session, _chain(bundle)
    presented = Presented(
        chain,
        None,
        session.mode,
        bundle.evidence,
        session.report_data(),
        bundle.collateral,
        bundle.manifest,
        bundle.boot_log,
        bundle.release,
    )
    claims = Claims(receipt.profile, receipt.image_digest, receipt.manifest_hash)
    at = _time_of(bundle, chain, receipt)
    return Proven(
        receipt, conclude(presented, claims, "the key that signed the receipt", trust, at)
    )


def _chain(bundle: Bundle) -> list[x509.Certificate]:
    if bundle.chain is None:
        return []
    try:
        chain = [parsed(each) for each in x509.load_pem_x509_certificates(bundle.chain)]
        if spki(chain[0].public_key()) == bundle.session.key:
            return chain
    except (*UNREADABLE, UnsupportedAlgorithm):
        pass
    raise ReceiptError("the bundle's certificate is not for the key that signed the receipt")


def _checksum(fields: dict[str, Any]) -> str:
    return sha256(msgspec.json.encode(fields, order="sorted")).hex()


def _public_key(der: bytes) -> ec.EllipticCurvePublicKey:
    try:
        key = load_der_public_key(der)
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise ReceiptError("the bundle's key is not an ECDSA public key")
    return key


def _check_exchange(exchange: Exchange, receipt: Receipt) -> None:
    request = request_hasher(exchange.method, exchange.target)
    request.update(exchange.request_body)
    # A newline in the target would let bytes move between it and the body.
    line = exchange.method + exchange.target
    if request.digest() != receipt.request_hash or "\n" in line or " " in line:
        raise ReceiptError("the request is not the one that the receipt is for")
    response = response_hasher(exchange.status)
    response.update(exchange.response_body)
    if response.digest() != receipt.response_hash:
        raise ReceiptError("the answer is not the one that the receipt is for")


def _time_of(bundle: Bundle, chain: list[x509.Certificate], receipt: Receipt) -> int:
    """The call's time, or a little later if the collateral or the leaf is: neither gains by it."""
    issued = [leaf.not_valid_before_utc.timestamp() for leaf in chain[:1]]
    if bundle.collateral is not None:
        issued.append(issued_at(bundle.evidence, bundle.collateral))
    return max(receipt.time, min(int(max(issued, default=0)), receipt.time + REPLAY_SECONDS))
