"""Vouchers: a wallet's statement, countersigned by the issuer, of whose session this is."""

from collections.abc import Iterable, Mapping
from typing import Literal

import cbor2
import msgspec
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import encode_dss_signature
from cryptography.hazmat.primitives.hashes import SHA256

from tollhouse.attestation.encoding import from_b64u, sha256
from tollhouse.attestation.leaf import Workload, workload_root
from tollhouse.attestation.sealed.channel import key_at

INVALID = "voucher-invalid"
_SKEW_SECONDS = 30


class VoucherError(Exception):
    """`reason` is one of the protocol's fixed words. The message quotes nothing of the voucher."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class UnknownSigner(VoucherError):
    """Fresher keys of the issuer might verify it."""


class _Signed(msgspec.Struct):
    v: Literal[1]
    payload: str
    hw_sig: str
    idp_sig: str


class Voucher(msgspec.Struct, frozen=True):
    version: Literal[1] = msgspec.field(name="1")
    subject: str = msgspec.field(name="2")
    sid: str = msgspec.field(name="3")
    workload_digest: bytes = msgspec.field(name="4")
    enc_pub: bytes = msgspec.field(name="6")
    not_before: int = msgspec.field(name="8")
    not_after: int = msgspec.field(name="9")
    wallet_key: bytes = msgspec.field(name="10")

    def check(self, enc_pub: bytes, workload_digest: bytes, now: float) -> None:
        if self.enc_pub != enc_pub:
            raise VoucherError("enc-changed", "the voucher is for another session key")
        if self.workload_digest != workload_digest:
            raise VoucherError("workload-changed", "the voucher is for another workload")
        if not self.not_before - _SKEW_SECONDS <= now < self.not_after:
            raise VoucherError("voucher-expired", "the voucher has expired, or is not yet valid")
        if not self.sid:
            raise VoucherError(INVALID, "the voucher has no sid")


def read_voucher(document: object, issuer_keys: Iterable[ec.EllipticCurvePublicKey]) -> Voucher:
    """The voucher, if the issuer and the wallet both signed it. It is still to be `check`ed."""
    try:
        signed = msgspec.convert(document, _Signed)
        payload, by_wallet, by_issuer = map(
            from_b64u, (signed.payload, signed.hw_sig, signed.idp_sig)
        )
        if not any(_verifies(key, by_issuer, payload + by_wallet) for key in issuer_keys):
            raise UnknownSigner(INVALID, "the issuer did not sign the voucher")
        members = msgspec.convert(cbor2.loads(payload), dict[int, object])
        voucher = msgspec.convert({str(key): value for key, value in members.items()}, Voucher)
        wallet_key = key_at(voucher.wallet_key)
    except (ValueError, cbor2.CBORError):
        raise VoucherError(INVALID, "the voucher is malformed") from None
    if not _verifies(wallet_key, by_wallet, payload):
        raise VoucherError(INVALID, "the wallet did not sign the voucher")
    return voucher


def _verifies(key: ec.EllipticCurvePublicKey, signature: bytes, message: bytes) -> bool:
    r, s = int.from_bytes(signature[:32]), int.from_bytes(signature[32:])
    try:
        key.verify(encode_dss_signature(r, s), message, ec.ECDSA(SHA256()))
    except InvalidSignature:
        return False
    return len(signature) == 64


def digest_of_fields(fields: Mapping[str, str]) -> bytes:
    lines = sorted(f"{name}={value}" for name, value in fields.items() if value)
    return sha256("\n".join(lines).encode())


def workload_digest(workload: Workload) -> bytes:
    """What a wallet computes from the app's leaf, which names no key source."""
    return digest_of_fields(
        {
            "workload_config_merkle_root": workload_root(workload).hex(),
            "workload_code_hash": workload.digest.hex(),
            "workload_image_ref": workload.image_ref.partition("@")[0],
        }
    )
