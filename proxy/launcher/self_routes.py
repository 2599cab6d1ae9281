"""The only two management routes that an app can reach, on a listener that knows no others."""

import asyncio
import hmac
from collections.abc import Awaitable, Callable
from functools import partial
from typing import cast

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from tollhouse.attestation.leaf import app_extension_oid
from tollhouse.proxy.config.loads import LoadError
from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.core.web import json_response, read_body, refusals
from tollhouse.proxy.launcher.load_store import Run
from tollhouse.wire.sizes import KIB

ACTIONS = ("config-complete", "attestation-extensions")

# This runs in the hub, which every app depends on, so no one app may use up its resources.
_CONNECTIONS = 16
_REQUEST_BYTES = 64 * KIB
_REQUEST_SECONDS = 10
_HANDLER_LIMITS = {"max_headers": 32, "auto_decompress": False, "lingering_time": 0}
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
        self._turn = asyncio.Lock()

    async def listen(self, host: str, port: int) -> str:
        app = web.Application(
            middlewares=[refusals("an app may call only " + " and ".join(ACTIONS)), self._from_app],
            client_max_size=_REQUEST_BYTES,
            handler_args=_HANDLER_LIMITS,
        )
        for action, handler in zip(ACTIONS, (self._configured, self._extend), strict=True):
            app.router.add_post(f"/api/v1/containers/{{name}}/{action}", handler)
        app.on_response_prepare.append(_close_after)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        try:
            self._server = await asyncio.get_running_loop().create_server(
                partial(_Admission, cast(web.Server, runner.server)), host, port
            )
        except OSError as error:
            raise LoadError(
                f"cannot listen for the app on {host}:{port} ({error.strerror}); the manager must "
                "run on the engine's machine, with `containers.manager_port` free"
            ) from error
        return f"http://{host}:{port}"

    def close(self) -> None:
        if self._server:
            self._server.close()

    @web.middleware
    async def _from_app(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.remote != self._peer:
            raise outside_refusal()
        return await handler(request)

    async def _configured(self, request: web.Request) -> web.Response:
        await self._admit(request)
        if not self._gated:
            return await self._publish({"frozen": "false"})
        self._run.configured = True
        return await self._publish({})

    async def _extend(self, request: web.Request) -> web.Response:
        body = await self._admit(request)
        self._run.extensions = _extended(self._run.extensions, body)
        return await self._publish({})

    async def _admit(self, request: web.Request) -> bytes:
        """The body of a request that has this app's token."""
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise Refusal(401, "token_required", "expected Bearer PRIVASYS_CONTAINER_TOKEN")
        if not hmac.compare_digest(
            token.strip().encode(errors="replace"), self._run.token.encode()
        ):
            raise Refusal(401, "token_invalid", "invalid container token")
        if request.match_info["name"] != self._name:
            raise Refusal(403, "wrong_container", "container token does not match {name} in path")
        return await read_body(request)

    async def _publish(self, more: dict[str, str]) -> web.Response:
        async with self._turn:
            await asyncio.sleep(_CHANGE_SECONDS)
            await self._changed()
        return json_response({"status": "ok", **more})


async def _close_after(_request: web.Request, response: web.StreamResponse) -> None:
    response.force_close()
    response.headers["Connection"] = "close"


class _Admission(asyncio.Protocol):
    """Hands a connection to aiohttp, which by itself bounds neither their number nor their life."""

    def __init__(self, server: web.Server) -> None:
        self._server = server

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        if len(self._server.connections) >= _CONNECTIONS:
            transport.close()
            return
        handler = self._server()
        transport.set_protocol(handler)
        handler.connection_made(transport)
        asyncio.get_running_loop().call_later(
            _REQUEST_SECONDS, cast(asyncio.Transport, transport).abort
        )


def _extended(extensions: dict[str, bytes], body: bytes) -> dict[str, bytes]:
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
