"""How a payer asks what became of an idempotency key, and what the manager answers."""

from typing import Annotated, Literal

import msgspec

from tollhouse.wire.price import Usage

PATH = "/__privasys/charges"
# Names the manager's store of keys. It comes with the evidence and with the price list.
STORE_HEADER = "X-Tollhouse-Store"

State = Literal["charged", "running", "not_charged", "unknown"]


class Sent(msgspec.Struct, forbid_unknown_fields=True):
    """Without this, a key that the manager lacks could be one that it has forgotten."""

    store: str  # as it was named before each request that carried the key
    seconds_ago: Annotated[float, msgspec.Meta(ge=0)]  # of the first such request


class Question(msgspec.Struct, forbid_unknown_fields=True):
    """In the body, where a gateway cannot change it."""

    key: str
    sent: Sent | None = None


class Statement(msgspec.Struct, omit_defaults=True):
    state: State
    call_id: str | None = None
    credits: Annotated[int, msgspec.Meta(ge=0)] = 0
    usage: Usage | None = None
    receipt: str | None = None
