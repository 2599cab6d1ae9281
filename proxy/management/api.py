"""The application, and who may call each of its routes."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Literal

from aiohttp import web
from aiohttp.typedefs import Handler

from tollhouse.proxy.auth.operators import identify_operator, is_operator
from tollhouse.proxy.auth.tokens import Tokens
from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.caller import Claims
from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.core.hub import ROUTE_HEADER
from tollhouse.proxy.core.web import refusals
from tollhouse.tokens.roles import BILLING, MANAGER, MONITORING

Level = Literal["monitor", "fees", "billing", "manager"]
_ADMITTED: dict[Level, frozenset[str]] = {
    "monitor": frozenset((MANAGER, MONITORING)),
    "fees": frozenset((MANAGER, MONITORING, BILLING)),
    "billing": frozenset((MANAGER, BILLING)),
    "manager": frozenset((MANAGER,)),
}
_TOKENS = web.AppKey("tokens", Tokens)

OperatorHandler = Callable[[web.Request, Claims], Awaitable[web.Response]]


def application(routes: Iterable[web.RouteDef], tokens: Tokens, limits: Limits) -> web.Application:
    not_found = "no app has this host name, and the management API has no such route"
    app = web.Application(
        middlewares=[_name_route, refusals(not_found)],
        client_max_size=limits.management_body_bytes,
        # A worker has already held the head to this limit.
        handler_args={"max_line_size": limits.head_bytes, "max_field_size": limits.head_bytes},
    )
    app[_TOKENS] = tokens
    app.add_routes(routes)
    return app


@web.middleware
async def _name_route(request: web.Request, handler: Handler) -> web.StreamResponse:
    response = await handler(request)
    response.headers["Cache-Control"] = "no-store"
    if resource := request.match_info.route.resource:
        response.headers[ROUTE_HEADER.decode()] = f"{request.method} {resource.canonical}"
    return response


async def operator_of(request: web.Request) -> tuple[Claims | None, str]:
    return await identify_operator(request.headers.get("Authorization"), request.app[_TOKENS])


def requiring(level: Level, handler: OperatorHandler, area: str = "") -> Handler:
    """`area` names the operation in a 403."""

    async def admit(request: web.Request) -> web.Response:
        claims, why_not = await operator_of(request)
        if claims is None or not is_operator(claims):
            raise Refusal(401, "unauthorized", why_not, [(b"WWW-Authenticate", b"Bearer")])
        if not claims.roles & _ADMITTED[level]:
            if level == "monitor":
                raise Refusal(403, "forbidden", "monitoring or manager role required")
            raise Refusal(403, "forbidden", f"manager role required for {area} operations")
        return await handler(request, claims)

    return admit
