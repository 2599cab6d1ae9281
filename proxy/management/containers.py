"""The management routes under /api/v1/containers."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from tollhouse.manifest.errors import quoted
from tollhouse.proxy.config.loads import LoadError, load_from_request
from tollhouse.proxy.core.exchange import Refusal
from tollhouse.proxy.core.tasks import finish
from tollhouse.proxy.launcher.app_supervisor import AppSupervisor
from tollhouse.proxy.launcher.self_routes import ACTIONS, outside_refusal
from tollhouse.proxy.launcher.uploads import Uploads, measured
from tollhouse.proxy.management.api import ManagementCall, Response, Route, json_response, read_json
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
    def __init__(
        self,
        audience: str,
        slots: Mapping[str, AppSupervisor],
        make_slot: Callable[[str], AppSupervisor],
        uploads: Uploads,
    ) -> None:
        self._audience = audience
        self._slots = slots
        self._make_slot = make_slot
        self._uploads = uploads

    def routes(self) -> list[Route]:
        return [
            Route("POST", _CONTAINERS, "manager", self._load, "container"),
            Route("DELETE", _ONE, "manager", self._unload, "container"),
            Route("POST", f"{_ONE}/freeze", "manager", self._freeze, "container"),
            Route("GET", f"{_ONE}/logs", "any", self._logs),
            *(Route("POST", f"{_ONE}/{action}", "any", _refuse_outsider) for action in ACTIONS),
        ]

    async def _load(self, call: ManagementCall) -> Response:
        try:
            document = read_json(call.body, dict[str, object])
            load, component = await measured(load_from_request(document))
        except LoadError as error:
            raise Refusal(400, "bad_load", str(error)) from error
        if not _permitted(call, lambda p: bool(p.digest) and load.image.endswith(f"@{p.digest}")):
            raise Refusal(403, "not_permitted", "container image not permitted by token policy")
        # A load unloads whatever had the name, so it takes the right to unload that too.
        slot = self._slots.get(load.name)
        if slot and slot.status():
            _check_may_unload(call, load.name)
        try:
            async with self._uploads.keeping(load, component):
                self._make_slot(load.name).request(load)
        except LoadError as error:
            raise Refusal(503, "not_serving", str(error)) from error
        return json_response({"name": load.name, "image": load.image, "status": "loading"}, 202)

    async def _unload(self, call: ManagementCall) -> Response:
        name = call.params["name"]
        _check_may_unload(call, name)
        if slot := self._slots.get(name):
            await _carry_out(slot.unload(), "unload_failed")
            await self._uploads.sweep()
        return json_response({"name": name, "status": "unloaded"})

    async def _freeze(self, call: ManagementCall) -> Response:
        name = call.params["name"]
        order = read_json(call.body, _Freeze)
        slot = self._slots.get(name)
        if not (slot and slot.wanted):
            raise Refusal(500, "not_loaded", f"container {quoted(name)} is not loaded")
        reason = (order.reason or "credits_exhausted") if order.frozen else None
        await _carry_out(slot.freeze(reason), "freeze_failed")
        return json_response({"name": name, "frozen": order.frozen})

    async def _logs(self, call: ManagementCall) -> Response:
        slot = self._slots.get(call.params["name"])
        source = slot.log_source if slot else None
        if not (
            source
            and call.claims
            and owner_role(
                call.claims, self._audience, source.load.app_id_hex, frozenset(source.load.owners)
            )
            == "owner"
        ):
            raise Refusal(403, "owner_required", "not authorised for this app's logs")
        try:
            query = msgspec.convert(call.query, _LogQuery, strict=False)
        except msgspec.ValidationError as error:
            message = "`stream` must be stdout or stderr, and `tail_bytes` a number above 0"
            raise Refusal(400, "bad_parameter", message) from error
        text = None
        if source.instance:
            reading = source.instance.logs(query.stream, min(query.tail_bytes, MIB))
            text = await _carry_out(reading, "logs_failed")
        if text is None:
            raise Refusal(404, "no_logs", "this app has no logs")
        return Response(
            200,
            text,
            content_type="text/plain; charset=utf-8",
            headers=[(b"X-Content-Type-Options", b"nosniff")],
        )


async def _refuse_outsider(call: ManagementCall) -> Response:
    raise outside_refusal()


async def _carry_out(work: Awaitable[T], code: str) -> T:
    """An order is carried out whole, even if whoever gave it hangs up."""
    try:
        return await finish(work)
    except LoadError as error:
        raise Refusal(500, code, str(error)) from error


def _permitted(call: ManagementCall, allows: Callable[[_Permit], bool]) -> bool:
    if call.claims is None:
        return False
    if call.claims.containers is msgspec.UNSET:
        return True
    try:
        return any(map(allows, msgspec.convert(call.claims.containers, list[_Permit])))
    except msgspec.ValidationError:
        return False


def _check_may_unload(call: ManagementCall, name: str) -> None:
    if not _permitted(call, lambda permit: permit.name == name):
        raise Refusal(403, "not_permitted", "container unload not permitted by token policy")
