"""How a ledger tells a manager what each payer can spend.

The ledger reads the manager's `Copy`, then its own books, and then sends an `Update`. The manager
takes it only if nothing has been updated or acknowledged in between. So figures apply in the order
in which they were read, and each includes exactly the fees that have been acknowledged.
"""

from typing import Annotated

from msgspec import Meta, Struct

from tollhouse.wire.api_keys import ID_PATTERN

ROUTE = "/api/v1/balances"
MAX_FIGURE = 2**53 - 1  # the most that every JSON parser reads exactly
MAX_FIGURES = 10_000  # in one update, which the manager stores in one transaction
MAX_KEY_APPS = 64
MAX_SUBJECT_BYTES = 255  # OpenID Connect Core, section 2

Figure = Annotated[int, Meta(ge=-MAX_FIGURE, le=MAX_FIGURE)]
Seq = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Name = Annotated[str, Meta(min_length=1, max_length=1024, pattern=r"^[^\x00]*\Z")]
KeyId = Annotated[str, Meta(pattern=ID_PATTERN)]


class KeyFigure(Struct, frozen=True, forbid_unknown_fields=True):
    """An API key that has not been revoked."""

    hash: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
    subject: Name
    left: Figure  # its cap, less every fee that names it, even a parked, refunded or owner's one
    expires: Seq  # Unix time
    apps: Annotated[list[Name], Meta(max_length=MAX_KEY_APPS)] | None = None  # None for any


class Copy(Struct, frozen=True):
    """How far a manager's copy of the balances has got."""

    version: Name  # changes with each update, acknowledgement and start
    issuer: Name  # whose subjects the payers are
    epoch: Name
    acknowledged: Seq
    cursor: Name | None  # that of the last update
    current: bool  # it has had a last page since the last acknowledgement
    blocked: Seq  # how many payers are on its list of blocked ones


class Update(Struct, frozen=True, forbid_unknown_fields=True):
    version: Name  # of the copy that this follows
    cursor: Name  # the ledger's note of where to go on from
    settled: Seq  # the last fee of the epoch that the figures include
    first: bool  # it begins a whole new set, and what that set does not name is dropped at its end
    last: bool  # no other figure has changed
    default_overdraft: Annotated[int, Meta(ge=0, le=MAX_FIGURE)]
    owners: dict[Name, Name]  # by app: the subject whose calls cost nothing
    spendable: Annotated[dict[Name, Figure], Meta(max_length=MAX_FIGURES)]  # by subject
    # A revoked key is None. Keys belong to the set as figures do, and `last` covers them too.
    api_keys: Annotated[dict[KeyId, KeyFigure | None], Meta(max_length=MAX_FIGURES)] = {}
