"""Who sent a request."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec

KeyFault = Literal["key_unknown", "key_expired", "key_not_for_app"]


@dataclass(frozen=True, slots=True)
class Claims:
    subject: str
    roles: frozenset[str]
    containers: Any = msgspec.UNSET


class Caller:
    """What has been verified about whoever sent a request."""

    platform: Claims | None = None  # of a platform token in Authorization, or an MCP endpoint's
    payer: str | None = None
    asserted: str | None = None  # the subject of a tool token or a sealed session
    via: str = ""
    bad_token: str = ""  # why a token that was sent is not a platform token
    cannot_pay: str = ""  # why the payer's token may not spend
    api_key: str | None = None  # the id of the key that names the payer
    key_fault: KeyFault | None = None  # why the key that was sent names nobody


def may_see(api_key: str | None, paid_by: str | None) -> bool:
    """Of its payer's calls, a token may see all, and an API key those that it paid for."""
    return api_key is None or api_key == paid_by
