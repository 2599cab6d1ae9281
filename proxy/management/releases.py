"""The route by which an operator gives the manager a signed release."""

import msgspec
from aiohttp import web

from tollhouse.proxy.core.caller import Claims
from tollhouse.proxy.core.logs import log
from tollhouse.proxy.core.tasks import finish
from tollhouse.proxy.core.web import json_response, read_body, read_json
from tollhouse.proxy.evidence.releases import Releases
from tollhouse.proxy.management.api import requiring


class _NewRelease(msgspec.Struct):
    statement: str


class ReleaseRoutes:
    def __init__(self, releases: Releases) -> None:
        self._releases = releases

    def routes(self) -> list[web.RouteDef]:
        return [web.put("/api/v1/release", requiring("manager", self._replace, "release"))]

    async def _replace(self, request: web.Request, claims: Claims) -> web.Response:
        sent = read_json(await read_body(request), _NewRelease)
        release = await finish(self._releases.replace(sent.statement.strip().encode()))
        log("release_replaced", **release.summary())
        return json_response({"status": "updated", **release.summary()})
