"""JSON that every parser reads the same way.

A body may be megabytes from a stranger, so no check here runs Python code for each value.
"""

from typing import Any

import msgspec

MAX_DEPTH = 64  # clients' parsers give up somewhere above 100
MAX_CONTAINERS = 50_000  # each costs far more time and memory than its two bytes

_AS_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def read_json(text: bytes) -> Any:
    """Raises ValueError, with the reason."""
    if _count(text, b"{") + _count(text, b"[") > MAX_DEPTH:
        _check_nesting(text)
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


def _check_nesting(text: bytes) -> None:
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    # Two quotes in a row have nothing between them that matters, whichever way they face.
    skeleton = unescaped.translate(_AS_BRACKETS, _NOT_STRUCTURE).replace(b'""', b"")
    brackets = b"".join(skeleton.split(b'"')[::2])
    if len(brackets) > 2 * MAX_CONTAINERS:
        raise ValueError(f"it has more than {MAX_CONTAINERS} objects and arrays")
    for _ in range(MAX_DEPTH):
        brackets = brackets.replace(b"[]", b"")  # the innermost level
    if brackets:
        raise ValueError(f"its brackets do not match, or are nested more than {MAX_DEPTH} deep")
