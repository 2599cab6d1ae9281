"""Ties an app's session key to attestation: the attested leaf key signs it."""

import msgspec
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256

from tollhouse.attestation.encoding import b64u, from_b64u
from tollhouse.attestation.leaf import IMAGE_DIGEST, MANIFEST_HASH
from tollhouse.attestation.sealed.channel import SealError, key_at

SESSION_KEY_PATH = "/__privasys/session-key"
# The leaf key also signs TLS handshakes, which begin with 64 spaces, and receipts, which are
# base64url. Neither can begin like this.
_DOMAIN = b"tollhouse session key v1\0"


class SignedKey(msgspec.Struct):
    enc_pub: str
    signature: str


def _statement(point: bytes, image_digest: bytes, manifest_hash: bytes) -> bytes:
    """It names the image and the prices, because a leaf's key outlives a change of either."""
    return _DOMAIN + image_digest + manifest_hash + point


def sign_session_key(
    point: bytes, image_digest: bytes, manifest_hash: bytes, leaf_key: ec.EllipticCurvePrivateKey
) -> SignedKey:
    signature = leaf_key.sign(_statement(point, image_digest, manifest_hash), ec.ECDSA(SHA256()))
    return SignedKey(b64u(point), b64u(signature))


def read_session_key(document: bytes, leaf: x509.Certificate) -> str:
    """The value to pin, if the key of this attested leaf signed it for what the leaf describes."""
    said = {each.oid.dotted_string: each.value.public_bytes() for each in leaf.extensions}
    leaf_key = leaf.public_key()
    try:
        signed = msgspec.json.decode(document, type=SignedKey)
        point = from_b64u(signed.enc_pub)
        key_at(point)
        if not isinstance(leaf_key, ec.EllipticCurvePublicKey):
            raise InvalidSignature
        statement = _statement(point, said[IMAGE_DIGEST], said[MANIFEST_HASH])
        leaf_key.verify(from_b64u(signed.signature), statement, ec.ECDSA(SHA256()))
    except (InvalidSignature, KeyError, ValueError, RecursionError):
        raise SealError(
            "the session key is not signed by the attested key for this image and price list"
        ) from None
    return b64u(point)
