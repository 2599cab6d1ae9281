"""What the hub and the workers send each other."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum, auto

import msgspec

from tollhouse.attestation.sealed.channel import SessionKeys
from tollhouse.proxy.core.apps import App
from tollhouse.proxy.core.leaf import IssuedLeaf
from tollhouse.wire.price import Usage


@dataclass(frozen=True, slots=True)
class Snapshot:
    """All that a worker routes by. It is swapped whole."""

    apps: tuple[App, ...]
    leaves: dict[str, IssuedLeaf]


@dataclass(frozen=True, slots=True)
class BlockedPayers:
    version: int = -1
    payers: frozenset[str] = frozenset()
    owners: dict[str, str] = field(default_factory=dict)  # by app; an owner's calls cost nothing


@dataclass(frozen=True, slots=True)
class Terms:
    prepaid: bool = False  # whether a priced call must hold its price
    owners: dict[str, str] = field(default_factory=dict)  # by app; an owner's calls hold nothing


class Loanable(Enum):
    SLOTS = auto()  # room for one fee each, by app
    CREDIT = auto()  # by payer, or by the name of an API key's cap


class ApiKey(msgspec.Struct, frozen=True, gc=False):
    """Part of the fee store's format."""

    id: str
    hash: str
    subject: str
    expires: int  # Unix time
    apps: tuple[str, ...] | None  # None for any


class Fee(msgspec.Struct, gc=False, omit_defaults=True):
    """An event of the feed, less the `seq` that storing it gives."""

    app: str
    function: str
    call_id: str
    caller_sub: str
    credits: int
    time: datetime
    image_digest: str
    issuer: str
    usage: Usage | None = None  # of a metered price
    api_key: str | None = None  # the id of the key that paid


class FeeBatch(msgspec.Struct, frozen=True, gc=False):
    """Some fees of one app, packed by `fees/batches.py` so that the hub need not look at each."""

    app: str
    count: int
    credits: int
    events: bytes
    by_payer: dict[str, int]  # their credits, and under their caps' names those of API keys


class Kept(msgspec.Struct, array_like=True):
    """A paid answer, for a repeat. Part of the fee store's format."""

    fee: Fee
    manifest_hash: bytes
    status: int
    reason: bytes
    headers: list[tuple[bytes, bytes]]
    body: bytes
    approval: str = ""  # unless it is the text of the fee


class KeyName(msgspec.Struct, gc=False):
    """One payer's idempotency key, by hashes alone."""

    id: bytes
    series: bytes | None = None  # all the keys of a series have one row; see `wire/keys.py`
    number: int = 0

    @property
    def row(self) -> bytes:
        return self.series or self.id


CLOSED = "closed"  # in place of a call's id, for a key that its payer was told is not charged


class KeyHolder(msgspec.Struct, gc=False):
    """The call that has an idempotency key."""

    call_id: str  # "" if all that is left of it is that its series has moved on
    request: bytes | None  # its fingerprint, unless its body was never read to the end
    answer: bytes | None = None
    app: str = ""  # this and the rest come only from `trace_key`
    credits: int = 0  # its fee, once that is stored
    running: bool = False


class Claim(msgspec.Struct, gc=False):
    key: KeyName
    call_id: str
    request: bytes | None
    app: str
    payer: str


class KeyEnding(msgspec.Struct, gc=False):
    """What becomes of a key when its call has ended."""

    claim: Claim
    freed: bool = False
    late_request: bytes | None = None  # the fingerprint, if the claim could not give it
    answer: bytes | None = None
    credits: int = 0


KeyFee = tuple[bytes, str, int]  # a key's row, its call's id, and that call's credits


class Pack(msgspec.Struct, gc=False):
    """Some answers and receipts of one payer at one app, packed by `fees/packs.py`."""

    app: str
    payer: str
    names: str
    contents: bytes


@dataclass(slots=True, eq=False)
class Records:
    """What a worker hands in. It is stored whole or not at all."""

    fees: list[FeeBatch] = field(default_factory=list)
    credit: dict[str, int] = field(default_factory=dict)  # borrowed, and spent on those fees
    endings: list[KeyEnding] = field(default_factory=list)  # that free a key or add to its claim
    key_fees: list[KeyFee] = field(default_factory=list)
    packs: list[Pack] = field(default_factory=list)
    spent_ids: list[tuple[int, bytes]] = field(default_factory=list)  # added by the hub

    def slots(self) -> dict[str, int]:
        return {batch.app: batch.count for batch in self.fees}


@dataclass(frozen=True, slots=True)
class Quoted:
    tee: str
    quote: bytes
    time: str
    proof: Sequence[bytes] | None = None  # of inclusion in a batch


@dataclass(frozen=True, slots=True)
class Session:
    """A sealed session."""

    keys: SessionKeys
    terms: bytes  # names the host, image and prices that it was opened for
    subject: str | None
    not_after: float  # Unix time. A session does not outlive its voucher.
