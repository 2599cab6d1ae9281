"""Idempotency keys in a series, of which a manager need keep only the latest.

By sending number n + 1, a caller says that it has the whole answer to number n. To a manager that
knows no series, each is an ordinary key.
"""

import secrets
from typing import Final

LAST_NUMBER: Final = 10**15 - 1

_HEX_DIGITS: Final = b"0123456789abcdef"


def new_series() -> str:
    return secrets.token_hex(16)


def series_key(series: str, number: int) -> str:
    """Its last part is new each time, so one key does not give away the others of its series."""
    return f"th1_{series}_{number}_{secrets.token_hex(16)}"


def read_series(key: bytes) -> tuple[bytes, int] | None:
    """A key's series and number, or None for an ordinary key."""
    parts = key.split(b"_")  # at a third of a regular expression's cost
    if len(parts) != 4 or parts[0] != b"th1":
        return None
    series, digits, last = parts[1], parts[2], parts[3]
    if len(series) != 32 or len(last) != 32 or (series + last).translate(None, _HEX_DIGITS):
        return None
    is_number = len(digits) <= 15 and digits.isdigit() and (digits == b"0" or digits[:1] != b"0")
    return (series, int(digits)) if is_number else None
