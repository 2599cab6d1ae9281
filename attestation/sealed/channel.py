"""Sealed sessions on the wire: their keys, the envelope, the sealed head and stream frames."""

import struct
from dataclasses import dataclass

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from tollhouse.attestation.errors import TollhouseError

BOOTSTRAP_PATH = "/__privasys/session-bootstrap"
SCHEME = "PrivasysSession"
SINGLE_TYPE = "application/privasys-sealed+cbor"
STREAM_TYPE = "application/privasys-sealed-stream+cbor"
MARKER = "__sealed=2"  # as the last query parameter, which the seal covers: a head is inside

ID_BYTES = 16  # of a session's id, and of a request's
MAX_ENVELOPE_BYTES = 16 * 1024 * 1024
MAX_HEAD_BYTES = 16 * 1024
MAX_LIFE_SECONDS = 600  # how far ahead a head's `exp` may be
WINDOW = 64  # how far out of order requests may arrive

LENGTH = struct.Struct(">I")
END_OF_STREAM = LENGTH.pack(0)
FRAME = struct.Struct(f">{ID_BYTES}sIB")  # the request's id, the frame's index and its kind
HEAD, DATA, END = range(3)

_UINT, _BYTES = 0x00, 0x40  # CBOR's major types, RFC 8949, section 3.1
_MEMBERS = {b"\x61v": _UINT, b"\x63ctr": _UINT, b"\x62ct": _BYTES}


class SealError(TollhouseError):
    """The bytes are malformed, or were not sealed for this session and request."""


class RequestHead(msgspec.Struct, gc=False):
    """In both heads, each character of a header's value stands for one byte."""

    id: str
    exp: int
    headers: dict[str, str] = {}


class ResponseHead(msgspec.Struct, gc=False):
    id: str
    status: int
    headers: dict[str, str]


def point_of(key: ec.EllipticCurvePublicKey) -> bytes:
    return key.public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)


def key_at(point: bytes) -> ec.EllipticCurvePublicKey:
    """Raises ValueError."""
    if len(point) != 65 or point[0] != 4:
        raise ValueError("not an uncompressed P-256 point")
    return ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), point)


@dataclass(frozen=True, slots=True, repr=False)
class SessionKeys:
    key: bytes
    request_prefix: bytes
    response_prefix: bytes

    @staticmethod
    def agree(
        ours: ec.EllipticCurvePrivateKey, theirs: ec.EllipticCurvePublicKey, session_id: bytes
    ) -> "SessionKeys":
        secret = ours.exchange(ec.ECDH(), theirs)

        def derive(info: bytes, length: int) -> bytes:
            return HKDF(SHA256(), length, session_id, info).derive(secret)

        return SessionKeys(
            derive(b"privasys-session/v1", 32),
            derive(b"privasys-dir/c2s", 4),
            derive(b"privasys-dir/s2c", 4),
        )

    @property
    def usable(self) -> bool:
        """Both directions use one key, so only the prefixes keep their nonces apart."""
        return self.request_prefix != self.response_prefix


class Channel:
    """One end of a session. It seals with each of `counters` at most once, in turn."""

    __slots__ = ("_cipher", "_end", "_incoming", "_outgoing", "next_counter")

    def __init__(self, keys: SessionKeys, counters: range, *, server: bool) -> None:
        self.next_counter, self._end = counters.start, counters.stop
        self._cipher = AESGCM(keys.key)
        self._outgoing = keys.response_prefix if server else keys.request_prefix
        self._incoming = keys.request_prefix if server else keys.response_prefix

    def seal(self, plaintext: bytes, context: bytes) -> bytes:
        """The envelope."""
        counter = self.next_counter
        if counter >= self._end:
            raise SealError("the session has used all its counters")
        self.next_counter = counter + 1
        sealed = self._cipher.encrypt(self._outgoing + counter.to_bytes(8), plaintext, context)
        return b"\xa3\x61v\x01\x63ctr%b\x62ct%b%b" % (
            _cbor_head(_UINT, counter),
            _cbor_head(_BYTES, len(sealed)),
            sealed,
        )

    def open(self, counter: int, sealed: bytes, context: bytes) -> bytes:
        try:
            return self._cipher.decrypt(self._incoming + counter.to_bytes(8), sealed, context)
        except InvalidTag:
            raise SealError("it was altered, or sealed for something else") from None


def context_of(method: str, target: str, session_id: str) -> bytes:
    """The associated data of a request and of its answer. `target` is exactly as sent."""
    return f"{method}:{target}:{session_id}".encode(errors="surrogateescape")


def _cbor_head(major: int, value: int) -> bytes:
    if value < 24:
        return (major | value).to_bytes(1)
    power = ((value.bit_length() - 1) // 8).bit_length()  # of two: its width in bytes
    return (major | 24 + power).to_bytes(1) + value.to_bytes(1 << power)


def read_envelope(data: bytes) -> tuple[int, bytes]:
    """The counter and the ciphertext.

    Anyone can send these bytes, and a general CBOR decoder would act on tags and nesting in them.
    """
    numbers: dict[bytes, int] = {}
    sealed, at = b"", 1
    try:
        for _ in _MEMBERS:
            name = data[at : at + 1 + (data[at] & 0x1F)]
            at += len(name) + 1
            value = data[at - 1] - _MEMBERS[name]
            if not 0 <= value < 28:
                break
            if value >= 24:
                start, at = at, at + (1 << value - 24)
                value = int.from_bytes(data[start:at])
            if name == b"\x62ct":
                sealed, at = data[at : at + value], at + value
            numbers[name] = value
    except LookupError:
        pass
    if len(numbers) != 3 or data[0] != 0xA3 or at != len(data):
        raise SealError("the envelope must be a CBOR map of v, ctr and ct, and nothing more")
    if numbers[b"\x61v"] != 1:
        raise SealError("only version 1 of the envelope is known")
    return numbers[b"\x63ctr"], sealed


def with_head(head: RequestHead | ResponseHead, body: bytes) -> bytes:
    text = msgspec.json.encode(head)
    return b"".join((LENGTH.pack(len(text)), text, body))


def split_head(plaintext: bytes) -> tuple[bytes, bytes]:
    """The head's JSON, and the body."""
    end = LENGTH.size + int.from_bytes(plaintext[: LENGTH.size])
    if end > len(plaintext):
        raise SealError("it is shorter than its stated length")
    return plaintext[LENGTH.size : end], plaintext[end:]


def marked(target: str) -> str:
    return f"{target}{'&' if '?' in target else '?'}{MARKER}"
