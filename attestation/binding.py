"""The recipes for report_data, the 64 bytes that tie a quote to a key and a TLS session."""

import hashlib
from collections.abc import Sequence
from datetime import UTC, datetime

from tollhouse.attestation.encoding import sha256

EXPORTER_LABEL = b"EXPORTER-privasys-ratls-attest-v2"
CONTEXT_BYTES = 32
TIME_FORMAT = "%Y-%m-%dT%H:%MZ"

# With the root this makes 60 bytes. The stock recipes hash 49, 81, 96 or 128, so no quote made
# for one mode can be presented for another.
_BATCH_DOMAIN = b"tollhouse-batched-attest-v1\0"
# Leaves and inner nodes are hashed apart, as in RFC 9162, section 2.1.1.
_LEAF, _NODE = b"\0", b"\1"


def quote_time(now: float) -> str:
    return datetime.fromtimestamp(now, UTC).strftime(TIME_FORMAT)


def deterministic_data(spki_hash: bytes, minute: str) -> bytes:
    """Binds the key but no session: whoever has stolen the key can replay it."""
    return hashlib.sha512(spki_hash + minute.encode()).digest()


def challenge_data(spki_hash: bytes, context: bytes, exported: bytes) -> bytes:
    """`exported` is the session's TLS exporter value for `context`, which is never sent."""
    return hashlib.sha512(spki_hash + context + exported).digest()


def batch_data(values: Sequence[bytes]) -> tuple[bytes, list[list[bytes]]]:
    """One report_data for many challenge values, and the inclusion proof of each."""
    level = [sha256(_LEAF + value) for value in values]
    proofs: list[list[bytes]] = [[] for _ in values]
    height = 0
    while len(level) > 1:
        for index, proof in enumerate(proofs):
            if (sibling := (index >> height) ^ 1) < len(level):
                proof.append(level[sibling])
        odd_one = level[len(level) & ~1 :]
        level = [*map(_parent, level[::2], level[1::2]), *odd_one]
        height += 1
    return _rooted(level[0]), proofs


def proven_data(value: bytes, proof: Sequence[bytes]) -> bytes:
    """The report_data of the batch in which `proof` places the challenge `value`."""
    node = sha256(_LEAF + value)
    for sibling in proof:
        node = _parent(node, sibling)
    return _rooted(node)


def _parent(one: bytes, other: bytes) -> bytes:
    # Only membership matters, so children are sorted and a proof needs no position.
    return sha256(_NODE + min(one, other) + max(one, other))


def _rooted(root: bytes) -> bytes:
    return hashlib.sha512(_BATCH_DOMAIN + root).digest()
