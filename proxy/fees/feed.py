"""A page of the fee feed. It stays packed until it is sent, and is then made piece by piece."""

from collections.abc import Iterator
from dataclasses import dataclass
from sqlite3 import Connection

from tollhouse.proxy.fees import ring
from tollhouse.proxy.fees.batches import numbered
from tollhouse.proxy.fees.database import read_state

_FEES_IN_A_PIECE = 500


@dataclass(frozen=True, slots=True)
class Page:
    seqs: range
    listed: str
    epoch: str
    more: bool

    def pieces(self) -> Iterator[bytes]:
        """Of its JSON."""
        parts, begun = [b'{"api_fees":['], self.seqs.start
        for held, events in ring.rows_in(self.listed):
            if held.start > self.seqs.start:
                parts.append(b",")
            if held.start - begun >= _FEES_IN_A_PIECE:
                yield b"".join(parts)
                parts, begun = [], held.start
            parts.append(numbered(events, held, self.seqs))
        more = b"true" if self.more else b"false"
        yield b"".join([*parts, b'],"epoch":"%b","more":%b}\n' % (self.epoch.encode(), more)])


def read_page(connection: Connection, after: int, limit: int) -> Page:
    first, newest = max(after, ring.acknowledged(connection)) + 1, ring.last_seq(connection)
    seqs = range(first, min(first + limit, newest + 1))
    listed = ring.listing(connection, seqs) if seqs else "[]"
    return Page(seqs, listed, read_state(connection, "epoch"), seqs.stop <= newest)
