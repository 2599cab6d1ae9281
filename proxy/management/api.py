"""Routes a management call to its handler, if the caller's roles allow it. Runs in the hub."""

import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal, TypeVar

import msgspec

from tollhouse.proxy.auth.tokens import Claims
from tollhouse.proxy.core.exchange import JSON, Refusal, method_not_allowed
from tollhouse.wire.headers import Headers

MANAGER = "privasys-platform:manager"
MONITORING = "privasys-platform:monitoring"
BILLING = "privasys-platform:billing"
INVALID_TOKEN = "invalid or expired token"

Level = Literal["monitor", "fees", "billing", "manager", "any"]
_ADMITTED: dict[Level, frozenset[str]] = {
    "monitor": frozenset((MANAGER, MONITORING)),
    "fees": frozenset((MANAGER, MONITORING, BILLING)),
    "billing": frozenset((MANAGER, BILLING)),
    "manager": frozenset((MANAGER,)),
}

Document = TypeVar("Document")


@dataclass(slots=True)
class ManagementCall:
    method: str
    path: str
    query: dict[str, str]
    body: bytes
    claims: Claims | None
    params: dict[str, str] = field(default_factory=dict)
    why_anonymous: str = INVALID_TOKEN


@dataclass(frozen=True, slots=True)
class Response:
    status: int
    body: bytes
    content_type: str = JSON[1].decode()
    headers: Headers = ()


@dataclass(frozen=True, slots=True)
class Route:
    method: str
    pattern: str
    level: Level  # with "any", the handler judges the caller
    handler: Callable[[ManagementCall], Awaitable[Response]]
    area: str = ""  # names the operation in a 403


def json_response(document: object, status: int = 200) -> Response:
    return Response(status, msgspec.json.encode(document) + b"\n")


def read_json(body: bytes, shape: type[Document]) -> Document:
    try:
        return msgspec.json.decode(body.decode("utf-8-sig"), type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Refusal(400, "bad_request", f"invalid request body: {error}") from None


class Router:
    def __init__(self, routes: Iterable[Route]) -> None:
        self._routes = [
            (re.compile(re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", route.pattern)), route)
            for route in routes
        ]

    async def answer(self, call: ManagementCall) -> tuple[str, Response | Refusal]:
        """The route's name, for the log and the metrics, and its answer."""
        methods = []
        for pattern, route in self._routes:
            if match := pattern.fullmatch(call.path):
                if route.method == call.method:
                    call.params = match.groupdict()
                    return f"{route.method} {route.pattern}", await _call(route, call)
                methods.append(route.method)
        if methods:
            return "other", method_not_allowed(*methods)
        message = "no app has this host name, and the management API has no such route"
        return "other", Refusal(404, "not_found", message)


async def _call(route: Route, call: ManagementCall) -> Response | Refusal:
    try:
        if route.level != "any":
            _authorise(route, call)
        return await route.handler(call)
    except Refusal as refusal:
        return refusal


def _authorise(route: Route, call: ManagementCall) -> None:
    roles = call.claims.roles if call.claims else frozenset()
    if not roles & _ADMITTED["fees"]:
        raise Refusal(401, "unauthorized", call.why_anonymous, [(b"WWW-Authenticate", b"Bearer")])
    if not roles & _ADMITTED[route.level]:
        if route.level == "monitor":
            raise Refusal(403, "forbidden", "monitoring or manager role required")
        raise Refusal(403, "forbidden", f"manager role required for {route.area} operations")
