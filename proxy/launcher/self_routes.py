"""The only two management routes that an app can reach, on a listener that knows no others."""

import asyncio
import hmac
import re
from collections.abc import Awaitable, Callable
from http import HTTPStatus

import httptools
import msgspec

from tollhouse.attestation.leaf import app_extension_oid
from tollhouse.proxy.config.loads import LoadError
from tollhouse.proxy.core.exchange import JSON, Refusal, body_too_large, method_not_allowed
from tollhouse.proxy.launcher.load_store import Run
from tollhouse.wire.sizes import KIB

ACTIONS = ("config-complete", "attestation-extensions")
_ROUTE = re.compile(rf"/api/v1/containers/([^/]+)/({'|'.join(ACTIONS)})".encode())

# This runs in the hub, which every app depends on, so no one app may use up its resources.
_CONNECTIONS = 16
_REQUEST_BYTES = 64 * KIB
_REQUEST_SECONDS = 10
_CHANGE_SECONDS = 0.1  # each one reissues a leaf, reaches every worker and is synced to disk
# The leaf goes out in every handshake, and many clients refuse a chain of more than 64 KiB.
_EXTENSIONS = 32
_EXTENSION_BYTES = 16 * KIB
_OID_LENGTH = 128


def outside_refusal() -> Refusal:
    return Refusal(403, "inside_only", "this endpoint is reachable only from inside the enclave")


class _Extension(msgspec.Struct):
    oid: str
    value_b64: bytes


class _Message:
    """Collects one request from httptools."""

    def __init__(self) -> None:
        self.method = b""
        self.target = b""
        self.headers: dict[bytes, bytes] = {}
        self.body = bytearray()
        self.complete = False

    def on_url(self, piece: bytes) -> None:
        self.target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_body(self, piece: bytes) -> None:
        self.body += piece

    def on_message_complete(self) -> None:
        self.complete = True


class SelfRoutes:
    def __init__(
        self, name: str, run: Run, gated: bool, peer: str, changed: Callable[[], Awaitable[None]]
    ) -> None:
        self._name = name
        self._run = run
        self._gated = gated
        self._peer = peer
        self._changed = changed
        self._server: asyncio.Server | None = None
        self._connections = 0
        self._turn = asyncio.Lock()

    async def listen(self, host: str, port: int) -> str:
        try:
            self._server = await asyncio.start_server(self._serve, host, port)
        except OSError as error:
            raise LoadError(
                f"cannot listen for the app on {host}:{port} ({error.strerror}); the manager must "
                "run on the engine's machine, with `containers.manager_port` free"
            ) from error
        return f"http://{host}:{port}"

    def close(self) -> None:
        if self._server:
            self._server.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._connections += 1
        try:
            if self._connections <= _CONNECTIONS:
                writer.write(await self._respond(reader, writer))
        except (OSError, EOFError):
            pass
        finally:
            self._connections -= 1
            writer.close()

    async def _respond(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bytes:
        try:
            async with asyncio.timeout(_REQUEST_SECONDS):
                message = await _read(reader)
            if (writer.get_extra_info("peername") or ("",))[0] != self._peer:
                raise outside_refusal()
            body = msgspec.json.encode(await self._act(message)) + b"\n"
            status, headers = 200, [JSON]
        except Refusal as refusal:
            status, refusal_headers, body = refusal.render()
            headers = list(refusal_headers)
        headers += [(b"Content-Length", b"%d" % len(body)), (b"Connection", b"close")]
        head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n".encode()
        return head + b"".join(b"%s: %s\r\n" % header for header in headers) + b"\r\n" + body

    async def _act(self, message: _Message) -> dict[str, str]:
        route = _ROUTE.fullmatch(message.target.partition(b"?")[0])
        if not route:
            raise Refusal(404, "not_found", "an app may call only " + " and ".join(ACTIONS))
        if message.method != b"POST":
            raise method_not_allowed("POST")
        scheme, _, token = message.headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer":
            raise Refusal(401, "token_required", "expected Bearer PRIVASYS_CONTAINER_TOKEN")
        if not hmac.compare_digest(token.strip(), self._run.token.encode()):
            raise Refusal(401, "token_invalid", "invalid container token")
        if route[1] != self._name.encode():
            raise Refusal(403, "wrong_container", "container token does not match {name} in path")
        answer = {"status": "ok"}
        if route[2] == b"attestation-extensions":
            self._run.extensions = _extended(self._run.extensions, message.body)
        elif self._gated:
            self._run.configured = True
        else:
            answer["frozen"] = "false"
        async with self._turn:
            await asyncio.sleep(_CHANGE_SECONDS)
            await self._changed()
        return answer


async def _read(reader: asyncio.StreamReader) -> _Message:
    message = _Message()
    parser = httptools.HttpRequestParser(message)
    size = 0
    while not message.complete:
        piece = await reader.read(_REQUEST_BYTES)
        if not piece:
            raise EOFError
        size += len(piece)
        if size > _REQUEST_BYTES:
            raise body_too_large(_REQUEST_BYTES)
        try:
            parser.feed_data(piece)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            raise Refusal(400, "bad_request", "this is not a plain HTTP/1.1 request") from error
    message.method = parser.get_method()
    return message


def _extended(extensions: dict[str, bytes], body: bytearray) -> dict[str, bytes]:
    try:
        extension = msgspec.json.decode(body, type=_Extension)
        if not extension.value_b64 or len(extension.oid) > _OID_LENGTH:
            raise ValueError(f"give a `value_b64`, and an `oid` of up to {_OID_LENGTH} characters")
        extensions = extensions | {app_extension_oid(extension.oid): extension.value_b64}
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise Refusal(400, "bad_extension", str(error).replace("`$.", "`")) from error
    if len(extensions) > _EXTENSIONS or sum(map(len, extensions.values())) > _EXTENSION_BYTES:
        raise Refusal(
            400,
            "bad_extension",
            f"an app may have {_EXTENSIONS} extensions, of {_EXTENSION_BYTES} bytes in all",
        )
    return extensions
