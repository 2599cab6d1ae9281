"""JSON that every parser reads the same way.

A body may be megabytes from a stranger, so what would be costly is refused before it is decoded,
and no check runs Python code for each value.
"""

import re
from typing import Any

import msgspec

from tollhouse.wire.sizes import KIB

MAX_DEPTH = 64  # clients' parsers give up somewhere above 100
MAX_CONTAINERS = 50_000  # each costs far more time and memory than its two bytes
MAX_VALUES = 100_000  # keys, strings and containers; the rest is cheap to pass over
MAX_DIGITS = 400  # a double has up to 309, and reading an integer is quadratic

_WORTH_THINNING_BYTES = 128 * KIB  # outside strings
_PLAIN_RUN = re.compile(rb',[^]["{}]*,')  # numbers, booleans and nulls in the midst of an array
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_AS_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[]{}"))


def read_json(text: bytes) -> Any:
    """Raises ValueError, with the reason."""
    if _may_pass_a_limit(text):
        _within_limits(text)
    return _decode(text)[0]


def read_outline(text: bytes) -> Any:
    """As `read_json`, but long arrays may lose plain values, whose syntax then goes unchecked."""
    if _may_pass_a_limit(text):
        pieces, outside = _within_limits(text)
        if len(outside) > _WORTH_THINNING_BYTES:
            pieces[::2] = _PLAIN_RUN.sub(b",", outside).split(b'"')
            text = b'"'.join(pieces).replace(b"\0", b"\\\\").replace(b"\1", b'\\"')
    return _decode(text)[0]


def rewritten(text: bytes) -> msgspec.Raw:
    """Of a text short enough to need no limit on strings or digits. Raises ValueError."""
    if _may_pass_a_limit(text):
        _check_nesting(_brackets(b"".join(_hide_escapes(text).split(b'"')[::2])))
    return msgspec.Raw(_decode(text)[1])


def _may_pass_a_limit(text: bytes) -> bool:
    return len(text) > MAX_DIGITS or _count(text, b"{") + _count(text, b"[") > MAX_DEPTH


def _decode(text: bytes) -> tuple[Any, bytes]:
    """The document, and how we would write it."""
    document = msgspec.json.decode(text)
    written = msgspec.json.encode(document)
    # Decoding keeps one member of each name, and each that it drops takes a colon with it.
    if _colons(text) != _count(written, b":"):
        raise ValueError("an object has the same key twice")
    return document, written


def _count(text: bytes, byte: bytes) -> int:
    """On long strings this is several times faster than `count`, which does not use memchr."""
    return len(text) - len(text.replace(byte, b""))


def _colons(text: bytes) -> int:
    if text.find(b"\\") < 0 or text.find(b"\\u003") < 0:
        return _count(text, b":")
    text = text.replace(b"\\\\", b"")
    return text.count(b":") + text.count(b"\\u003a") + text.count(b"\\u003A")


def _hide_escapes(text: bytes) -> bytes:
    """Escaped backslashes and quotes become the bytes 0 and 1, which JSON cannot hold."""
    if text.find(b"\0") >= 0 or text.find(b"\1") >= 0:
        raise ValueError("it has a control character")
    if text.find(b"\\") >= 0:
        text = text.replace(b"\\\\", b"\0").replace(b'\\"', b"\1")
    return text


def _within_limits(text: bytes) -> tuple[list[bytes], bytes]:
    """The text split at its quotes, and the text with one quote in place of each string."""
    text = _hide_escapes(text)
    _check_values(marks := text.count(b'"'))
    pieces = text.split(b'"')
    outside = b'"'.join(pieces[::2])
    brackets = _brackets(outside)
    _check_values(marks + len(brackets))
    if outside.translate(_DIGITS_AS_ZEROS).find(b"0" * (MAX_DIGITS + 1)) >= 0:
        raise ValueError(f"it has a number of more than {MAX_DIGITS} digits")
    _check_nesting(brackets)
    return pieces, outside


def _check_values(marks: int) -> None:
    """Each has two quotes or two brackets."""
    if marks > 2 * MAX_VALUES:
        raise ValueError(f"it has more than {MAX_VALUES} keys, strings, objects and arrays")


def _brackets(outside_strings: bytes) -> bytes:
    return outside_strings.translate(_AS_BRACKETS, _NOT_STRUCTURE)


def _check_nesting(brackets: bytes) -> None:
    if len(brackets) > 2 * MAX_CONTAINERS:
        raise ValueError(f"it has more than {MAX_CONTAINERS} objects and arrays")
    for _ in range(MAX_DEPTH):
        brackets = brackets.replace(b"[]", b"")  # the innermost level
        if not brackets:
            return
    raise ValueError(f"its brackets do not match, or are nested more than {MAX_DEPTH} deep")
