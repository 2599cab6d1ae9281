"""Which headers cross the proxy, in each direction."""

import re
from collections.abc import Callable, Iterable, Sequence

Headers = Sequence[tuple[bytes, bytes]]

JSON = (b"Content-Type", b"application/json")
PLAIN = (b"Content-Type", b"text/plain; charset=utf-8")
NO_STORE = (b"Cache-Control", b"no-store")

# What becomes of a request header. They combine, and zero means that it is dropped.
_READ = 1
_PASS = 2
_REFUSE = 4

# RFC 9110, section 7.6.1. Each side of the proxy does its own framing.
_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer"
    b" transfer-encoding upgrade".split()
)
# We read these, and pass them on only by a decision made elsewhere.
_HELD = frozenset(
    b"authorization connection content-length expect idempotency-key sec-websocket-protocol"
    b" transfer-encoding upgrade x-app-auth x-billing-approved x-billing-receipt x-forwarded-for"
    b" x-privasys-edge x-privasys-sealed x-privasys-wallet-attestation"
    b" x-privasys-wallet-proof".split()
)
# RFC 9110, section 5.3: of two copies, we might read one and the app the other.
_SINGLE = frozenset(
    b"content-length content-location content-range content-type etag host max-forwards server"
    b" transfer-encoding user-agent".split()
)
_READ_AND_PASSED = _SINGLE | {b"origin"}
# An app would take these for our word, or would route by them instead of the path that we priced.
_FORGED = re.compile(
    rb"forwarded|x-(original-url|rewrite-url|real-ip|(billing|forwarded|tollhouse)-.*"
    rb"|privasys-(sub|sub-via|transport|email|name|attestation|attestation-level"
    rb"|configure-authorized|spend|spend-proof|peer-.*|voucher-(jti|provider|claims|rp-id)))"
)
_OURS_IN_ANSWERS = re.compile(
    rb"x-(billing|tollhouse)-.*|idempotent-replayed"
    rb"|x-privasys-(payer-refused|inner-status|transport)"
)
_CACHING = frozenset((b"cache-control", b"cdn-cache-control", b"surrogate-control"))
_TOKEN = re.compile(rb"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")


class BadHeader(ValueError):
    """The message names the header, and never quotes its value."""


class _ByName(dict[bytes, tuple[int, bytes]]):
    """Remembers the treatment and lower-case form of each name, as it was spelled."""

    def __init__(self, treatment: Callable[[bytes, bytes], int]) -> None:
        self._treatment = treatment

    def __missing__(self, name: bytes) -> tuple[int, bytes]:
        lower = name.lower()
        # CGI and WSGI servers read `_` and `-` as one character.
        found = self._treatment(lower, lower.replace(b"_", b"-")), lower
        if len(name) <= 64:
            if len(self) >= 2048:
                self.clear()
            self[name] = found
        return found


def _request_treatment(lower: bytes, dashed: bytes) -> int:
    if lower in _HELD:
        return _READ
    if lower == b"sec-websocket-key1":  # a draft's handshake, whose body has no stated length
        return _REFUSE
    if dashed in _HELD or dashed in _HOP_BY_HOP or _FORGED.fullmatch(dashed):
        return 0
    return _READ | _PASS if lower in _READ_AND_PASSED else _PASS


def _answer_treatment(lower: bytes, dashed: bytes) -> int:
    if lower == b"connection":
        return _READ
    if lower in _HOP_BY_HOP or _OURS_IN_ANSWERS.fullmatch(dashed):
        return 0
    return _READ | _PASS if lower in _CACHING else _PASS


_REQUEST_NAMES = _ByName(_request_treatment)
_ANSWER_NAMES = _ByName(_answer_treatment)


def list_items(value: bytes) -> list[bytes]:
    """The items of a comma-separated header value, in lower case."""
    return [item.strip() for item in value.lower().split(b",")]


def is_well_formed(name: bytes, value: bytes) -> bool:
    """Whether a header that no HTTP parser has checked is safe to write into a message."""
    return bool(_TOKEN.fullmatch(name)) and not _CONTROL.search(value)


def content_length(value: bytes) -> int:
    """Of a value that a parser has accepted, which may have more zeros than `int` will read."""
    return int(value.strip().lstrip(b"0") or 0)


def states_at_most(headers: Headers, most_bytes: int) -> bool:
    """Whether an answer states its length, and that is short enough."""
    return any(
        name.lower() == b"content-length" and content_length(value) <= most_bytes
        for name, value in headers
    )


def render(headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    lines = b"\r\n".join(map(b": ".join, headers))
    return lines + b"\r\n" if lines else b""


def sort_request_headers(headers: Headers) -> tuple[dict[bytes, bytes], Headers]:
    """The headers that we read, by lower-case name, and those that may go to the app.

    Raises BadHeader.
    """
    fields: dict[bytes, bytes] = {}
    passed = []
    for header in headers:
        treatment, lower = _REQUEST_NAMES[header[0]]
        if treatment & _PASS:
            passed.append(header)
        if treatment & _READ:
            if lower not in fields:
                fields[lower] = header[1]
            elif lower in _SINGLE:
                raise BadHeader(f"the header {lower.decode()} may be sent only once")
            else:
                fields[lower] += b", " + header[1]
        elif treatment == _REFUSE:
            raise BadHeader(f"the header {lower.decode()} is not served")
    if b"connection" in fields:
        return fields, _without_named(passed, fields[b"connection"])
    return fields, passed


def scrub_answer(headers: Headers, paid: bool) -> list[tuple[bytes, bytes]]:
    passed = []
    connection = caching = b""
    for header in headers:
        treatment, lower = _ANSWER_NAMES[header[0]]
        if treatment == _PASS:
            passed.append(header)
        elif lower == b"connection":
            connection += header[1] + b","
        elif treatment and not paid:
            passed.append(header)
        elif lower == b"cache-control":
            caching += header[1] + b","
    if connection:
        passed = _without_named(passed, connection)
    if paid:
        passed.append((b"Cache-Control", _private(caching) if caching else b"private"))
    return passed


def _without_named(
    headers: list[tuple[bytes, bytes]], connection: bytes
) -> list[tuple[bytes, bytes]]:
    if connection in (b"keep-alive", b"keep-alive,"):
        return headers
    named = set(list_items(connection)) - {b"host", b"content-length"}
    return [header for header in headers if header[0].lower() not in named]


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
