"""JSON that every parser reads the same way.

A body may be megabytes from a stranger, so what would be costly is refused before it is decoded,
and no check runs Python code for each value.
"""

from typing import Any

import msgspec

MAX_DEPTH = 64  # clients' parsers give up somewhere above 100
MAX_CONTAINERS = 50_000  # each costs far more time and memory than its two bytes
MAX_VALUES = 100_000  # counting each key as one
MAX_DIGITS = 400  # a double has up to 309, and reading an integer is quadratic

_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_AS_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[]{}"))


def read_json(text: bytes) -> Any:
    """Raises ValueError, with the reason."""
    if len(text) > MAX_DIGITS or _count(text, b"{") + _count(text, b"[") > MAX_DEPTH:
        _check_size(text)
    document = msgspec.json.decode(text)
    # Decoding keeps one member of each name, and each that it drops takes a colon with it.
    if _colons(text) != _count(msgspec.json.encode(document), b":"):
        raise ValueError("an object has the same key twice")
    return document


def _count(text: bytes, byte: bytes) -> int:
    """On long strings this is several times faster than `count`, which does not use memchr."""
    return len(text) - len(text.replace(byte, b""))


def _colons(text: bytes) -> int:
    if text.find(b"\\") < 0 or text.find(b"\\u003") < 0:
        return _count(text, b":")
    text = text.replace(b"\\\\", b"")
    return text.count(b":") + text.count(b"\\u003a") + text.count(b"\\u003A")


def _check_size(text: bytes) -> None:
    if text.find(b"\\") >= 0:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    pieces = text.split(b'"', 2 * MAX_VALUES + 1)
    outside_strings = b"".join(pieces[::2])
    separators = _count(outside_strings, b",") + _count(outside_strings, b":")
    if len(pieces) > 2 * MAX_VALUES + 1 or separators >= MAX_VALUES:
        raise ValueError(f"it has more than {MAX_VALUES} keys and values")
    if outside_strings.translate(_DIGITS_AS_ZEROS).find(b"0" * (MAX_DIGITS + 1)) >= 0:
        raise ValueError(f"it has a number of more than {MAX_DIGITS} digits")
    brackets = outside_strings.translate(_AS_BRACKETS, _NOT_STRUCTURE)
    if len(brackets) > 2 * MAX_CONTAINERS:
        raise ValueError(f"it has more than {MAX_CONTAINERS} objects and arrays")
    for _ in range(MAX_DEPTH):
        brackets = brackets.replace(b"[]", b"")  # the innermost level
        if not brackets:
            return
    raise ValueError(f"its brackets do not match, or are nested more than {MAX_DEPTH} deep")
