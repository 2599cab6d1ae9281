"""Which headers cross the proxy, in each direction."""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import compress
from operator import itemgetter
from typing import Final

Headers = Sequence[tuple[bytes, bytes]]

JSON: Final = (b"Content-Type", b"application/json")
PLAIN: Final = (b"Content-Type", b"text/plain; charset=utf-8")
NO_STORE: Final = (b"Cache-Control", b"no-store")

# RFC 9110, section 7.6.1. Each side of the proxy does its own framing.
_HOP_BY_HOP: Final = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer"
    b" transfer-encoding upgrade".split()
)
# We read these, and pass them on only by a decision made elsewhere.
_HELD: Final = frozenset(
    b"authorization connection content-length expect idempotency-key sec-websocket-protocol"
    b" transfer-encoding upgrade x-app-auth x-billing-approved x-billing-receipt x-forwarded-for"
    b" x-privasys-edge x-privasys-sealed x-privasys-wallet-attestation"
    b" x-privasys-wallet-proof".split()
)
# RFC 9110, section 5.3: of two copies, we might read one and the app the other.
_SINGLE: Final = frozenset(
    b"content-length content-location content-range content-type etag host max-forwards server"
    b" transfer-encoding user-agent".split()
)
# An app would take these for our word, or would route by them instead of the path that we priced.
# gunicorn takes SCRIPT_NAME and PATH_INFO from a proxy that it trusts, as it does us.
_FORGED: Final = re.compile(
    rb"forwarded|script-name|path-info"
    rb"|x-(original-url|rewrite-url|real-ip|(billing|forwarded|tollhouse)-.*"
    rb"|privasys-(sub|sub-via|transport|email|name|attestation|attestation-level"
    rb"|configure-authorized|spend|spend-proof|peer-.*|voucher-(jti|provider|claims|rp-id)))"
)
_OURS_IN_ANSWERS: Final = re.compile(
    rb"x-(billing|tollhouse)-.*|idempotent-replayed"
    rb"|x-privasys-(payer-refused|inner-status|transport)"
)
_CACHING: Final = frozenset((b"cache-control", b"cdn-cache-control", b"surrogate-control"))
_TOKEN: Final = re.compile(rb"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_CONTROL: Final = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
_PRIVATE: Final = (b"Cache-Control", b"private")
_name: Final = itemgetter(0)


class BadHeader(ValueError):
    """The message names the header, and never quotes its value."""


# A client or an app sends the same names each time, so each list of names is judged once.
_remembered = functools.lru_cache(maxsize=256)


@_remembered
def _request_plan(names: tuple[bytes, ...], connection: bytes) -> tuple[list[bytes], bytes, bool]:
    """The names in lower case, a format for the lines that may pass, and whether any repeats."""
    lower = [name.lower() for name in names]
    repeated = {name for name, count in Counter(lower).items() if count > 1}
    if ambiguous := repeated & _SINGLE:
        raise BadHeader(f"the header {min(ambiguous).decode()} may be sent only once")
    if b"sec-websocket-key1" in lower:  # a draft's handshake, whose body has no stated length
        raise BadHeader("the header sec-websocket-key1 is not served")
    named = _named_in(connection)
    lines = [
        b"%.0b"
        if name in named or dashed in _HELD or dashed in _HOP_BY_HOP or _FORGED.fullmatch(dashed)
        else sent.replace(b"%", b"%%") + b": %b\r\n"
        for sent, name, dashed in zip(names, lower, map(_dashed, lower), strict=True)
    ]
    return lower, b"".join(lines), bool(repeated)


@_remembered
def _answer_plan(names: tuple[bytes, ...], paid: bool) -> tuple[list[bool], list[int], list[int]]:
    """Which may go to the caller, and where Connection and Cache-Control stand."""
    lower = [name.lower() for name in names]
    passes = [
        not (name in _HOP_BY_HOP or _OURS_IN_ANSWERS.fullmatch(_dashed(name)))
        and not (paid and name in _CACHING)
        for name in lower
    ]
    return (
        passes,
        [index for index, name in enumerate(lower) if name == b"connection"],
        [index for index, name in enumerate(lower) if name == b"cache-control"],
    )


def _dashed(name: bytes) -> bytes:
    """CGI and WSGI servers read `_` and `-` as one character."""
    return name.replace(b"_", b"-")


def list_items(value: bytes) -> list[bytes]:
    """The items of a comma-separated header value, in lower case."""
    return [item.strip() for item in value.lower().split(b",")]


def is_well_formed(name: bytes, value: bytes) -> bool:
    """Whether a header that no HTTP parser has checked is safe to write into a message."""
    return bool(_TOKEN.fullmatch(name)) and not _CONTROL.search(value)


def content_length(value: bytes) -> int:
    """Of a value that a parser has accepted, which may have more zeros than `int` will read."""
    return int(value if len(value) < 20 else value.strip().lstrip(b"0") or 0)


def is_encoded(content_encoding: bytes) -> bool:
    return content_encoding.strip().lower() not in (b"", b"identity")


def media_of(headers: Headers) -> tuple[bytes, bool]:
    """An answer's Content-Type, and whether its body is compressed."""
    content_type, encoded = b"", False
    for name, value in headers:
        if len(name) in {12, 16}:  # a quicker test than that of the name
            if (name := name.lower()) == b"content-type":
                content_type = value
            elif name == b"content-encoding" and is_encoded(value):
                encoded = True
    return content_type, encoded


def media_type_in(content_type: bytes) -> bytes:
    return content_type.partition(b";")[0].strip().lower()


def without_length(headers: Headers) -> list[tuple[bytes, bytes]]:
    return [header for header in headers if header[0].lower() != b"content-length"]


def states_at_most(headers: Headers, most_bytes: int) -> bool:
    """Whether an answer states its length, and that is short enough."""
    return any(
        name.lower() == b"content-length" and content_length(value) <= most_bytes
        for name, value in headers
    )


def render(headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    lines = b"\r\n".join(map(b": ".join, headers))
    return lines + b"\r\n" if lines else b""


def sort_request_headers(headers: Headers) -> tuple[dict[bytes, bytes], bytes]:
    """All by lower-case name, with repeats joined; and the lines that may go to the app.

    Raises BadHeader.
    """
    names, values = zip(*headers) if headers else ((), ())  # noqa: B905
    lower, lines, repeats = _request_plan(names, b"")
    fields = dict(zip(lower, values))  # noqa: B905
    if repeats:
        fields.clear()
        for name, value in zip(lower, values, strict=True):
            fields[name] = fields[name] + b", " + value if name in fields else value
    if b"connection" in fields:
        lines = _request_plan(names, fields[b"connection"])[1]
    return fields, lines % values


def scrub_answer(headers: Headers, paid: bool) -> list[tuple[bytes, bytes]]:
    passes, connection, caching = _answer_plan(tuple(map(_name, headers)), paid)
    passed = list(compress(headers, passes))
    for index in connection:
        if (value := headers[index][1]) != b"keep-alive":
            named = _named_in(value)
            passed = [header for header in passed if header[0].lower() not in named]
    if paid:
        said = caching and b",".join([headers[index][1] for index in caching])
        passed.append((b"Cache-Control", _private(said)) if said else _PRIVATE)
    return passed


def _named_in(connection: bytes) -> set[bytes]:
    return set(list_items(connection)) - {b"host", b"content-length"}


def _private(cache_control: bytes) -> bytes:
    """A shared cache must not hand a paid answer to someone who did not pay."""
    kept = [
        directive.strip()
        for directive in cache_control.split(b",")
        if directive.strip().lower().partition(b"=")[0] not in (b"public", b"s-maxage", b"")
    ]
    if not {b"private", b"no-store"} & {directive.lower() for directive in kept}:
        kept.insert(0, b"private")
    return b", ".join(kept)
