"""The hash and the base64 flavour that every attestation format uses."""

import base64
import hashlib

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes


def sha256(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def b64u(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def from_b64u(text: str) -> bytes:
    """Tolerates padding, but no second spelling of the same bytes. Raises ValueError."""
    bare = text.rstrip("=")
    data = base64.b64decode(bare.replace("-", "+").replace("_", "/") + "==")
    if b64u(data) != bare:
        raise ValueError("not base64url")
    return data


def spki(key: CertificatePublicKeyTypes) -> bytes:
    """The key's DER SubjectPublicKeyInfo, whose hash is how evidence names a leaf."""
    return key.public_bytes(
        serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    )
