"""The management routes under /api/v1/containers."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Literal, TypeVar

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from tollhouse.manifest.errors import quoted
from tollhouse.proxy.config.loads import LoadError, load_from_request
from tollhouse.proxy.core.caller import Claims
from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.core.tasks import finish
from tollhouse.proxy.core.web import json_response, read_body, read_json
from tollhouse.proxy.launcher.launcher import Launcher
from tollhouse.proxy.launcher.self_routes import ACTIONS, outside_refusal
from tollhouse.proxy.launcher.uploads import measured
from tollhouse.proxy.management.api import operator_of, requiring
from tollhouse.proxy.rules.gate import owner_role
from tollhouse.wire.sizes import KIB, MIB

_CONTAINERS = "/api/v1/containers"
_ONE = _CONTAINERS + "/{name}"

T = TypeVar("T")


class _Permit(Struct):
    """An entry of a token's `containers` claim."""

    name: str = ""
    digest: Annotated[str, Meta(pattern=r"^(sha256:[0-9a-f]{64})?\Z")] = ""


class _Freeze(Struct):
    frozen: bool
    reason: Annotated[str, Meta(max_length=200)] | None = None


class _LogQuery(Struct):
    stream: Literal["stdout", "stderr"] = "stderr"
    tail_bytes: Annotated[int, Meta(gt=0)] = 64 * KIB


class ContainerRoutes:
    def __init__(self, audience: str, launcher: Launcher) -> None:
        self._audience = audience
        self._launcher = launcher
        self._supervisors = launcher.supervisors
        self._uploads = launcher.uploads

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post(_CONTAINERS, requiring("manager", self._load, "container")),
            web.delete(_ONE, requiring("manager", self._unload, "container")),
            web.post(f"{_ONE}/freeze", requiring("manager", self._freeze, "container")),
            web.get(f"{_ONE}/logs", self._logs, allow_head=False),
            *(web.post(f"{_ONE}/{action}", _refuse_outsider) for action in ACTIONS),
        ]

    async def _load(self, request: web.Request, claims: Claims) -> web.Response:
        try:
            document = read_json(await read_body(request), dict[str, object])
            load, component = await measured(load_from_request(document))
        except LoadError as error:
            raise Refusal(400, "bad_load", str(error)) from error
        if not _permitted(claims, lambda p: bool(p.digest) and load.image.endswith(f"@{p.digest}")):
            raise Refusal(403, "not_permitted", "container image not permitted by token policy")
        # A load unloads whatever had the name, so it takes the right to unload that too.
        supervisor = self._supervisors.get(load.name)
        if supervisor and supervisor.status():
            _check_may_unload(claims, load.name)
        try:
            async with self._uploads.keeping(load, component):
                self._launcher.supervisor_of(load.name).request(load)
        except LoadError as error:
            raise Refusal(503, "not_serving", str(error)) from error
        return json_response({"name": load.name, "image": load.image, "status": "loading"}, 202)

    async def _unload(self, request: web.Request, claims: Claims) -> web.Response:
        name = request.match_info["name"]
        _check_may_unload(claims, name)
        if supervisor := self._supervisors.get(name):
            await _carry_out(supervisor.unload(), "unload_failed")
            await self._uploads.sweep()
        return json_response({"name": name, "status": "unloaded"})

    async def _freeze(self, request: web.Request, claims: Claims) -> web.Response:
        name = request.match_info["name"]
        order = read_json(await read_body(request), _Freeze)
        supervisor = self._supervisors.get(name)
        if not (supervisor and supervisor.wanted):
            raise Refusal(500, "not_loaded", f"container {quoted(name)} is not loaded")
        reason = (order.reason or "credits_exhausted") if order.frozen else None
        await _carry_out(supervisor.freeze(reason), "freeze_failed")
        return json_response({"name": name, "frozen": order.frozen})

    async def _logs(self, request: web.Request) -> web.Response:
        claims, _ = await operator_of(request)
        supervisor = self._supervisors.get(request.match_info["name"])
        source = supervisor.log_source if supervisor else None
        if not (
            source
            and claims
            and owner_role(
                claims, self._audience, source.load.app_id_hex, frozenset(source.load.owners)
            )
            == "owner"
        ):
            raise Refusal(403, "owner_required", "not authorised for this app's logs")
        try:
            query = msgspec.convert(dict(request.query), _LogQuery, strict=False)
        except msgspec.ValidationError as error:
            message = "`stream` must be stdout or stderr, and `tail_bytes` a number above 0"
            raise Refusal(400, "bad_parameter", message) from error
        text = None
        if source.instance:
            reading = source.instance.logs(query.stream, min(query.tail_bytes, MIB))
            text = await _carry_out(reading, "logs_failed")
        if text is None:
            raise Refusal(404, "no_logs", "this app has no logs")
        headers = {"Content-Type": "text/plain; charset=utf-8", "X-Content-Type-Options": "nosniff"}
        return web.Response(body=text, headers=headers)


async def _refuse_outsider(request: web.Request) -> web.Response:
    raise outside_refusal()


async def _carry_out(work: Awaitable[T], code: str) -> T:
    """An order is carried out whole, even if whoever gave it hangs up."""
    try:
        return await finish(work)
    except LoadError as error:
        raise Refusal(500, code, str(error)) from error


def _permitted(claims: Claims, allows: Callable[[_Permit], bool]) -> bool:
    if claims.containers is msgspec.UNSET:
        return True
    try:
        return any(map(allows, msgspec.convert(claims.containers, list[_Permit])))
    except msgspec.ValidationError:
        return False


def _check_may_unload(claims: Claims, name: str) -> None:
    if not _permitted(claims, lambda permit: permit.name == name):
        raise Refusal(403, "not_permitted", "container unload not permitted by token policy")
