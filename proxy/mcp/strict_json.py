"""JSON that every parser reads the same way.

A body may be megabytes from a stranger, so no check here runs Python code for each value.
"""

from typing import Any

import msgspec

MAX_DEPTH = 64  # clients' parsers give up somewhere above 100

_AS_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def read_json(text: bytes) -> Any:
    """Raises ValueError, with the reason."""
    if _is_too_deep(text):
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    try:
        document = msgspec.json.decode(text)
    except RecursionError:  # brackets that never close
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep") from None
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


def _is_too_deep(text: bytes) -> bool:
    if _count(text, b"{") + _count(text, b"[") <= MAX_DEPTH:
        return False
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    outside_strings = unescaped.translate(_AS_BRACKETS, _NOT_STRUCTURE).split(b'"')[::2]
    brackets = b"".join(outside_strings)
    for _ in range(MAX_DEPTH):
        brackets = brackets.replace(b"[]", b"")  # the innermost level
    return b"[]" in brackets
