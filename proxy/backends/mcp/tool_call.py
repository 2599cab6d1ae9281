"""A tool of an app's MCP server as a Backend, so that the one gate and charge rule serve it."""

from functools import partial

import msgspec

from tollhouse.proxy.backends.mcp.channel import Heard, OnProgress
from tollhouse.proxy.backends.mcp.client import McpClient, NoRoom
from tollhouse.proxy.backends.mcp.messages import kept_result, outcome_of
from tollhouse.proxy.core.exchange import Answer, Request, WholeAnswer
from tollhouse.proxy.core.shares.heavy_work import json_weight
from tollhouse.wire import mcp
from tollhouse.wire.headers import JSON, Headers
from tollhouse.wire.mcp import Result, failure
from tollhouse.wire.mcp_headers import Mirror

_BUSY = "the app has as many sessions as it may: retry shortly"


class ToolCall:
    """The Backend of one call. Its answer is the tool's result, with a 200 only for a success."""

    __slots__ = ("_arguments", "_client", "_mirrors", "_modern", "_name", "_progress", "_result")

    def __init__(
        self,
        client: McpClient,
        name: str,
        arguments: bytes,
        mirrors: tuple[Mirror, ...],
        modern: bool = False,
        on_progress: OnProgress | None = None,
    ) -> None:
        self._client = client
        self._name = name
        self._arguments = arguments
        self._mirrors = mirrors
        self._modern = modern
        self._progress = on_progress
        self._result: Result | None = None

    async def send(self, request: Request, header_lines: bytes) -> Answer:
        client, call = self._client, (self._name, self._arguments, self._mirrors, self._modern)
        try:
            heard = await client.call(request, header_lines, *call, self._progress)
        except NoRoom:
            return self._answer(503, failure(_BUSY, {mcp.REFUSAL: "app_busy"}))
        meta = heard.said and heard.said.result and heard.said.result.get("_meta")
        weight = json_weight(bytes(meta)) if meta else 0  # the rest is only copied
        return await client.heavy.run(request.owner, weight, partial(self._convert, heard))

    async def take(self, request: Request, status: int, headers: Headers, body: bytes) -> Result:
        """The result whose text is `body`. Only a replay's has to be read."""
        result, self._result = self._result, None
        read = partial(kept_result, body)
        return result or await self._client.heavy.run(request.owner, json_weight(body), read)

    def close(self) -> None:
        return

    def _convert(self, heard: Heard) -> Answer:
        return self._answer(*outcome_of(heard.status, heard.said, heard.text))

    def _answer(self, status: int, result: Result) -> Answer:
        self._result = result
        return WholeAnswer(status, [JSON], msgspec.json.encode(result))
