"""Addresses and requests, checked and rendered before anything is sent."""

import asyncio
import functools
import io
import ipaddress
import re
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

import msgspec

from tollhouse.client.errors import BadRequest
from tollhouse.client.uploads import Files, read_uploads
from tollhouse.manifest.invocation import Invocation, form_fields
from tollhouse.manifest.mcp_paths import is_endpoint
from tollhouse.manifest.model import Route, Tool
from tollhouse.manifest.routes import route_key
from tollhouse.manifest.served import Served
from tollhouse.wire.forms import form_body
from tollhouse.wire.headers import is_well_formed
from tollhouse.wire.sizes import KIB

Body = bytes | str | Iterable[bytes] | AsyncIterable[bytes]
Params = Mapping[str, Any]

PIECE_BYTES = 256 * KIB
WALLET_PROOF = "x-privasys-wallet-proof"

# The client writes these itself. A caller's copy could pay behind its consent policy's back.
_OURS = frozenset(
    {
        "connection",
        "content-length",
        "expect",
        "host",
        "idempotency-key",
        "transfer-encoding",
        "upgrade",
        "x-billing-approved",
        "x-billing-receipt",
    }
)
_METHOD = re.compile(r"[A-Z][A-Z-]*")
_HOST = re.compile(r"[a-z0-9_.:-]+")
_KEPT_IN_TARGETS = "%/?:@!$&'()*+,;=[]"
_USUALLY_BODILESS = ("GET", "HEAD", "OPTIONS", "DELETE")


@dataclass(frozen=True, slots=True)
class Origin:
    host: str
    port: int

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == 443 else f"{host}:{self.port}"

    @property
    def server_name(self) -> bytes | None:
        """For SNI, which cannot carry an address."""
        try:
            ipaddress.ip_address(self.host)
        except ValueError:
            return self.host.encode()
        return None


def split_url(url: str) -> tuple[Origin, str]:
    """The origin, and the path with its query."""
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").rstrip(".").encode("idna").decode()
        origin = Origin(host, 443 if parts.port is None else parts.port)
    except ValueError as error:
        raise BadRequest(f'"{url}" is not a valid URL: {error}') from None
    if parts.username is not None:
        raise BadRequest("the URL must hold no user name or password; pass a token instead")
    if parts.scheme != "https" or not _HOST.fullmatch(host):
        raise BadRequest(f'the URL must look like "https://tool.example", not "{url}"')
    return origin, (parts.path or "/") + (f"?{parts.query}" if parts.query else "")


def bare_origin(url: str) -> Origin:
    origin, path = split_url(url)
    if path != "/":
        raise BadRequest(f'a client takes a URL with no path: "https://{origin}"')
    return origin


def header_line(name: str, value: str) -> bytes:
    field = name.encode(errors="replace"), value.encode(errors="replace")
    if not is_well_formed(*field):
        raise BadRequest(f"the header {name!r} has a character that HTTP does not allow")
    return b"%s: %s\r\n" % field


class Message:
    """A request, less the headers that depend on the connection's attested price."""

    __slots__ = ("body", "body_taken", "head", "method", "names", "target")

    def __init__(
        self,
        origin: Origin,
        method: str,
        path: str,
        *,
        params: Params | None = None,
        headers: Mapping[str, str] | None = None,
        json: object = msgspec.UNSET,
        body: Body = b"",
        form: Params | None = None,
        files: Files | None = None,
    ) -> None:
        self.method = method = method.upper()
        if not _METHOD.fullmatch(method):
            raise BadRequest(f"{method!r} is not an HTTP method")
        if not path.startswith("/"):
            raise BadRequest(f'the path must start with "/", not {path!r}')
        self.target = quote(path, _KEPT_IN_TARGETS, errors="surrogateescape")
        if params:
            self.target += ("&" if "?" in path else "?") + urlencode(params, doseq=True)
        self.head = f"{method} {self.target} HTTP/1.1\r\nHost: {origin}\r\n".encode()
        self.names = {name.lower() for name in headers or ()}
        if ours := self.names & _OURS:
            raise BadRequest(f"the client sets the header {min(ours)} itself")
        for name, value in (headers or {}).items():
            self.head += header_line(name, value)
        if form or files:
            if body != b"" or json is not msgspec.UNSET or "content-type" in self.names:
                raise BadRequest("form and files make the whole body, and its Content-Type")
            body, content_type = _form(form or {}, files)
            self.head += header_line("Content-Type", content_type)
        if json is not msgspec.UNSET:
            if body != b"":
                raise BadRequest("give either json or body, not both")
            body = _encoded(json)
            if "content-type" not in self.names:
                self.head += b"Content-Type: application/json\r\n"
        self.body = _sendable(body)
        self.body_taken = False  # a streamed body can be read only once
        if not isinstance(self.body, bytes):
            # The manager says 100 once the gate has passed the call, so a refusal consumes nothing.
            self.head += b"Transfer-Encoding: chunked\r\nExpect: 100-continue\r\n"
        elif self.body or method not in _USUALLY_BODILESS:
            self.head += b"Content-Length: %d\r\n" % len(self.body)

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]

    def chosen(self, route: Route) -> Route:
        """The tool that the manager will take this for, of several on a route. Raises Unclear."""
        body = self.body if route.needs_body(self.method) else b""
        if not isinstance(body, bytes):
            raise BadRequest("this route's price depends on the body, so give it whole")
        return route.chosen(self.method, self.target, map(str.encode, self.names), "", body)

    async def pieces(self) -> AsyncIterator[bytes]:
        body = self.body
        if isinstance(body, bytes):
            for start in range(0, len(body), PIECE_BYTES):
                yield body[start : start + PIECE_BYTES]
            return
        self.body_taken = True
        if isinstance(body, AsyncIterable):
            async for piece in body:
                yield piece
            return
        if isinstance(body, io.BufferedIOBase | io.RawIOBase):  # whose own iterator gives lines
            body = iter(functools.partial(body.read, PIECE_BYTES), b"")
        source = iter(body)
        while (taken := await asyncio.to_thread(next, source, None)) is not None:
            if not isinstance(taken, bytes | bytearray | memoryview):
                raise BadRequest("a body's pieces must be bytes")
            yield bytes(taken)


def tool_request(
    served: Served | None,
    name: str,
    arguments: Params,
    files: Files | None,
    headers: Mapping[str, str] | None,
) -> tuple[str, str, Mapping[str, str], bytes]:
    """The method, target, headers and body that call a tool."""
    tool = tool_named(served, name)
    method, target, body, content_type = invoke(served, tool, _encoded(arguments), files)
    headers = headers or {}
    if content_type and "content-type" not in map(str.lower, headers):
        headers = {**headers, "Content-Type": content_type}
    elif tool.sends_form:
        raise BadRequest(f"the tool {name!r} takes a form, whose Content-Type the client sets")
    return method, target, headers, body


def tool_named(served: Served | None, name: str) -> Tool:
    tools = served.manifest.tools if served else ()
    if tool := next((each for each in tools if each.name == name), None):
        return tool
    names = ", ".join(each.name for each in tools[:20]) or "none"
    raise BadRequest(f"the app has no tool {name!r}; it has {names}")


def invoke(
    served: Served | None, tool: Tool, arguments: bytes, files: Files | None, at: str = ""
) -> Invocation:
    if served is None:
        raise BadRequest("the management API has no tools")
    try:
        invocation = served.invoker.request(tool, arguments, read_uploads(files), at)
        # There the arguments would be a message, which can approve any price, past any budget.
        if is_endpoint(served.manifest.mcp, route_key(invocation[1].partition("?")[0])):
            raise ValueError(f"this call of {tool.name!r} would go to the MCP endpoint instead")
        return invocation
    except ValueError as error:
        raise BadRequest(str(error)) from None


def _form(form: Params, files: Files | None) -> tuple[bytes, str]:
    try:
        return form_body(form_fields(_encoded(form)), read_uploads(files))
    except ValueError as error:
        raise BadRequest(str(error)) from None


def _sendable(body: Body) -> bytes | Iterable[bytes] | AsyncIterable[bytes]:
    if isinstance(body, str):
        return body.encode()
    if isinstance(body, bytes | bytearray | memoryview):
        return bytes(body)
    pieces: object = body
    if isinstance(pieces, Iterable | AsyncIterable) and not isinstance(pieces, Mapping):
        return pieces
    raise BadRequest("body must be bytes, text, a file or pieces of bytes; for JSON use json=")


def _encoded(document: object) -> bytes:
    try:
        return msgspec.json.encode(document)
    except (TypeError, ValueError, RecursionError) as error:
        raise BadRequest(f"the request cannot be written as JSON: {error}") from None
