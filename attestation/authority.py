"""The CA that signs a manager's leaves."""

import secrets
from datetime import UTC, datetime, timedelta
from typing import Self

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa

from tollhouse.attestation import certificates

LIFETIME = timedelta(days=3650)  # each way, so that one made by a wrong clock stays valid

SigningKey = (
    ec.EllipticCurvePrivateKey
    | rsa.RSAPrivateKey
    | ed25519.Ed25519PrivateKey
    | ed448.Ed448PrivateKey
)


class AuthorityError(Exception):
    """The certificate and key cannot serve as a CA."""


class Authority:
    def __init__(self, cert_pem: bytes, key_pem: bytes) -> None:
        self.cert_pem = cert_pem
        self.key_pem = key_pem
        self.certificate = _read_certificate(cert_pem)
        self.common_name = certificates.common_name(self.certificate)
        self._key = _read_key(key_pem)
        if self._key.public_key() != self.certificate.public_key():
            raise AuthorityError("the CA key does not belong to the CA certificate")

    @classmethod
    def create(cls) -> Self:
        key = certificates.new_key()
        now = datetime.now(UTC)
        # A name of its own, so that a trust store can hold the CAs of several managers.
        name = f"Tollhouse CA {secrets.token_hex(4)}"
        root = certificates.new_root(name, key, (now - LIFETIME, now + LIFETIME))
        key_pem = key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        return cls(certificates.pem(root), key_pem)

    def sign(self, builder: x509.CertificateBuilder) -> x509.Certificate:
        return certificates.sign(builder, self.certificate, self._key)

    def __reduce__(self) -> tuple[type[Self], tuple[bytes, bytes]]:
        return type(self), (self.cert_pem, self.key_pem)


def _read_certificate(cert_pem: bytes) -> x509.Certificate:
    try:
        certificate = x509.load_pem_x509_certificate(cert_pem)
        values = [extension.value for extension in certificate.extensions]
    except (ValueError, x509.DuplicateExtension, x509.InvalidVersion) as error:
        raise AuthorityError("the CA certificate is not a PEM certificate") from error
    if not any(isinstance(value, x509.BasicConstraints) and value.ca for value in values):
        raise AuthorityError("the CA certificate is not a CA: it lacks basicConstraints CA:TRUE")
    if any(isinstance(value, x509.KeyUsage) and not value.key_cert_sign for value in values):
        raise AuthorityError("the CA certificate's keyUsage lacks keyCertSign")
    if certificate.not_valid_after_utc < datetime.now(UTC):
        raise AuthorityError(
            f"the CA certificate expired on {certificate.not_valid_after_utc:%Y-%m-%d}"
        )
    return certificate


def _read_key(key_pem: bytes) -> SigningKey:
    try:
        key = serialization.load_pem_private_key(key_pem, password=None)
    except TypeError as error:
        raise AuthorityError("the CA key is encrypted; supply it without a password") from error
    except (ValueError, UnsupportedAlgorithm) as error:
        raise AuthorityError("the CA key is not a PEM private key") from error
    if not isinstance(key, SigningKey):
        raise AuthorityError("the CA key must be an EC, RSA, Ed25519 or Ed448 key")
    return key
