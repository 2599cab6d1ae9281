"""Reads and replays a boot event log in the TCG's format: a TPM's, or TDX's CCEL.

Registers vouch only for each event's index, digest and order. Its type and data can be anything.
"""

import hashlib
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from tollhouse.attestation.errors import EvidenceError

Algorithm = Literal["sha256", "sha384"]

MOST_BYTES = 1024 * 1024  # a log takes tens of KiB, and the CCEL's padded area 256

_ALGORITHM_IDS = {"sha256": 0x0B, "sha384": 0x0C}
_NO_ACTION = 3  # the type of an event that extends no register
_SIGNATURE = b"Spec ID Event03\0"
_PADDING = (b"\xff" * 8, bytes(8))  # where an event's index and type would be


@dataclass(frozen=True, slots=True)
class Event:
    index: int  # a PCR; in a CCEL, 1 to 4 for RTMR0 to RTMR3
    type: int
    digest: bytes
    data: bytes


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self.offset = 0

    def take(self, length: int) -> bytes:
        start, self.offset = self.offset, self.offset + length
        if self.offset > len(self._data):
            raise EvidenceError("the boot log is cut short")
        return self._data[start : self.offset]

    def number(self, length: int) -> int:
        return int.from_bytes(self.take(length), "little")

    def at_end(self) -> bool:
        following = self._data[self.offset : self.offset + 8]
        return any(padding.startswith(following) for padding in _PADDING)


def read_log(log: bytes, algorithm: Algorithm) -> list[Event]:
    """The events that extended a register, each with its digest by that algorithm."""
    wanted, events = _ALGORITHM_IDS[algorithm], []
    for index, kind, digests, data in _records(_Reader(_bounded(log))):
        if kind == _NO_ACTION:
            continue
        # At any other length, a digest could hide part of the register's value before it.
        if len(digests.get(wanted, b"")) != hashlib.new(algorithm).digest_size:
            raise EvidenceError(f"the boot log has an event with no {algorithm} digest")
        events.append(Event(index, kind, digests[wanted], data))
    return events


def replay(events: Iterable[Event]) -> dict[int, bytes]:
    """The value of each register that was extended."""
    registers: dict[int, bytes] = {}
    for event in events:
        size = len(event.digest)
        before = registers.get(event.index, bytes(size))
        registers[event.index] = hashlib.new(f"sha{size * 8}", before + event.digest).digest()
    return registers


def without_padding(log: bytes) -> bytes:
    reader = _Reader(_bounded(log))
    for _ in _records(reader):
        pass
    return log[: reader.offset]


def _bounded(log: bytes) -> bytes:
    if len(log) > MOST_BYTES:
        raise EvidenceError(f"the boot log is larger than {MOST_BYTES} bytes")
    return log


def _records(reader: _Reader) -> Iterator[tuple[int, int, dict[int, bytes], bytes]]:
    sizes = _digest_sizes(reader)
    while not reader.at_end():
        index, kind, count = struct.unpack("<III", reader.take(12))
        digests = {}
        for _ in range(count):
            if (algorithm := reader.number(2)) not in sizes:
                raise EvidenceError("the boot log has a digest that its header does not announce")
            digests[algorithm] = reader.take(sizes[algorithm])
        yield index, kind, digests, reader.take(reader.number(4))


def _digest_sizes(reader: _Reader) -> dict[int, int]:
    """From the first event, which alone has the older format."""
    reader.take(28)  # its index, type and SHA-1 digest
    header = _Reader(reader.take(reader.number(4)))
    if not header.take(24).startswith(_SIGNATURE):
        raise EvidenceError("the boot log is not a TCG event log")
    return {header.number(2): header.number(2) for _ in range(header.number(4))}
