"""What every certificate that we make has in common."""

from datetime import datetime
from typing import TypeVar

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519
from cryptography.hazmat.primitives.asymmetric.types import (
    CertificateIssuerPrivateKeyTypes,
    CertificatePublicKeyTypes,
)
from cryptography.x509.oid import NameOID

COMMON_NAME_LENGTH = 64  # RFC 5280, appendix A
# All that reading a damaged certificate or CRL can raise.
UNREADABLE = (
    ValueError,
    TypeError,
    LookupError,
    x509.DuplicateExtension,
    x509.InvalidVersion,
    x509.UnsupportedGeneralNameType,
)

Signed = TypeVar("Signed", x509.Certificate, x509.CertificateRevocationList)


def parsed(item: Signed) -> Signed:
    """The library parses these parts on first use. This makes damage raise UNREADABLE now."""
    _ = item.issuer.rfc4514_string(), item.extensions
    return item


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def pem(*certificates: x509.Certificate) -> bytes:
    return b"".join(each.public_bytes(serialization.Encoding.PEM) for each in certificates)


def common_name(certificate: x509.Certificate) -> str:
    names = certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
    return str(names[0].value) if names else ""


def draft(
    name: str, key: CertificatePublicKeyTypes, valid: tuple[datetime, datetime], *, ca: bool
) -> x509.CertificateBuilder:
    """A certificate that lacks only its issuer and its particular extensions."""
    usage = x509.KeyUsage(
        digital_signature=not ca,
        key_cert_sign=ca,
        crl_sign=ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(_named(name))
        .public_key(key)
        .serial_number(x509.random_serial_number() >> 31 | 1)  # 128 bits, and never 0
        .not_valid_before(valid[0])
        .not_valid_after(valid[1])
        .add_extension(x509.BasicConstraints(ca=ca, path_length=None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )


def sign(
    builder: x509.CertificateBuilder,
    issuer: x509.Certificate,
    issuer_key: CertificateIssuerPrivateKeyTypes,
) -> x509.Certificate:
    for extension in issuer.extensions:
        if isinstance(extension.value, x509.SubjectKeyIdentifier):
            link = x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(extension.value)
            builder = builder.add_extension(link, critical=False)
    hashes_itself = isinstance(issuer_key, ed25519.Ed25519PrivateKey | ed448.Ed448PrivateKey)
    return builder.issuer_name(issuer.subject).sign(
        issuer_key, None if hashes_itself else hashes.SHA256()
    )


def new_root(
    name: str, key: ec.EllipticCurvePrivateKey, valid: tuple[datetime, datetime]
) -> x509.Certificate:
    builder = draft(name, key.public_key(), valid, ca=True)
    return builder.issuer_name(_named(name)).sign(key, hashes.SHA256())


def with_raw_extension(
    builder: x509.CertificateBuilder, oid: str, value: bytes
) -> x509.CertificateBuilder:
    extension = x509.UnrecognizedExtension(x509.ObjectIdentifier(oid), value)
    return builder.add_extension(extension, critical=False)


def raw_extensions(certificate: x509.Certificate) -> dict[str, bytes]:
    """The values of the extensions that X.509 itself does not define, by OID."""
    return {
        extension.oid.dotted_string: extension.value.value
        for extension in certificate.extensions
        if isinstance(extension.value, x509.UnrecognizedExtension)
    }


def _named(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name[:COMMON_NAME_LENGTH])])
