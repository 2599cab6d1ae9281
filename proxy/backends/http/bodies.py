"""Whether a body could pass for a request. No I/O.

An app that leaves all or part of a body unread goes on to parse it as its next request, which no
gate has seen. Servers differ in what they take for a request line, so these tests are broad: a
false alarm costs only a new connection, or a moment's wait.
"""

import re
import string
from typing import Final

# Python's `split` takes all of these for white space, and a target may begin with an escape.
_SPACES: Final = b"\t\n\v\f\r\x1c\x1d\x1e\x1f\x85\xa0"
_FOLDED: Final = bytes.maketrans(
    string.ascii_uppercase.encode() + _SPACES + b"%\\",
    string.ascii_lowercase.encode() + b" " * len(_SPACES) + b"//",
)
_FIRST_LINE: Final = re.compile(rb"[ %b]*+([A-Za-z][^\n]*+|\Z)(\n?)" % _SPACES)
_BLANK_LINE: Final = re.compile(rb"[ %b]*(\n|\Z)" % _SPACES)


def may_hold_request(body: bytes) -> bool:
    """Every request line has a path, a URL or a version after a space, or is HTTP/0.9's GET."""
    folded = body.translate(_FOLDED)
    return folded.find(b" /") >= 0 or folded.find(b" http") >= 0 or body.find(b"GET") >= 0


def may_begin_with_request(start: bytes, whole: bool) -> bool:
    """`start` is the body, or as much of it as has arrived."""
    line = _FIRST_LINE.match(start)
    return line is not None and (not (whole or line[2]) or may_hold_request(line[1]))


def begins_blank(body: bytes) -> bool:
    """A server that finds a blank line in place of a request may close without a word."""
    return _BLANK_LINE.match(body) is not None
