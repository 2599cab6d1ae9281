"""The ways in which a request can ask a framework to take it for one with another method."""

import re
from collections.abc import Iterable

HEADERS = (b"x-http-method-override", b"x-http-method", b"x-method-override")
PARAMETERS = ("_method", ".method")  # PHP reads a leading `.` in a name as `_`

_ESCAPES = [(form % c, bytes([c])) for c in b"_.method [\0" for form in (b"%%%02x", b"\\u%04x")]
# As a name in a query, a form, a multipart head or JSON. The literal comes first, for speed.
_PARAMETER = re.compile(rb"""method(?<=[&;"'=+\s][_.]method)[&;"'=\[\s\0]""")


def has_override(header_names: Iterable[bytes], target: str, body: bytes) -> bool:
    """`header_names` are in lower case. In doubt, it has."""
    if any(name.replace(b"_", b"-") in HEADERS for name in header_names):
        return True
    query = target.partition("?")[2].encode(errors="replace")
    text = b"&%b&%b&" % (query.lower(), body.lower())
    if b"%" in text or b"\\" in text:
        for escape, character in _ESCAPES:
            text = text.replace(escape, character)
    return _PARAMETER.search(text.replace(b"\\", b"")) is not None
