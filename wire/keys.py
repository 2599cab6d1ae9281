"""Idempotency keys in a series, of which a manager need keep only the latest.

By sending number n + 1, a caller says that it has the whole answer to number n. To a manager that
knows no series, each is an ordinary key.
"""

import re
import secrets

LAST_NUMBER = 10**15 - 1

_SERIES_KEY = re.compile(rb"th1_([0-9a-f]{32})_(0|[1-9][0-9]{0,14})_[0-9a-f]{32}")


def new_series() -> str:
    return secrets.token_hex(16)


def series_key(series: str, number: int) -> str:
    """Its last part is new each time, so one key does not give away the others of its series."""
    return f"th1_{series}_{number}_{secrets.token_hex(16)}"


def read_series(key: bytes) -> tuple[bytes, int] | None:
    """A key's series and number, or None for an ordinary key."""
    found = _SERIES_KEY.fullmatch(key)
    return (found[1], int(found[2])) if found else None
