"""Asks a running MCP server for its tools, over Streamable HTTP. It calls none of them."""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from importlib.metadata import version

import aiohttp

from tollhouse.importer.draft import RULES, Draft, Json
from tollhouse.importer.sources import MAX_DEPTH, pieces_of, session_with
from tollhouse.manifest.errors import ManifestError, quoted
from tollhouse.manifest.fields import Fields, parse_json
from tollhouse.wire import mcp
from tollhouse.wire.events import EventReader

MAX_PAGES = 1000

_KEPT = ("name", "title", "description", "inputSchema")
_ENVELOPE = {mcp.VERSION_KEY: mcp.MODERN, mcp.CAPABILITIES_KEY: {}}


class _Refused(ManifestError):
    pass


def import_mcp(url: str) -> Draft:
    return asyncio.run(_import(url))


async def _import(url: str) -> Draft:
    async with session_with(url) as session:
        server = _Server(session, url)
        try:
            listed = await server.tools()
        finally:
            await server.leave()
    for each in listed:
        if not isinstance(each.get("name"), str):
            raise ManifestError(f"{url} lists a tool with no name")
    tools = [{key: each[key] for key in _KEPT if each.get(key)} for each in listed]
    return Draft({"mcp": server.path, "undeclared": "deny"}, [t | {RULES: {}} for t in tools])


class _Server:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self.path = ""  # after any redirect
        self._session = session
        self._url = url
        self._headers = {"Accept": "application/json, text/event-stream"}
        self._last_id = 0

    async def tools(self) -> list[Json]:
        try:
            await self._shake_hands()
        except _Refused as refusal:  # perhaps it serves only the era that has no handshake
            self._headers |= {"MCP-Protocol-Version": mcp.MODERN, "Mcp-Method": "tools/list"}
            try:
                return await self._pages({"_meta": _ENVELOPE})
            except _Refused:
                advice = "give the URL of an MCP server's Streamable HTTP endpoint, often /mcp"
                raise ManifestError(f"{refusal}; {advice}") from None
        return await self._pages({})

    async def leave(self) -> None:
        if "Mcp-Session-Id" in self._headers:
            with suppress(aiohttp.ClientError):
                (await self._session.delete(self._url, headers=self._headers)).release()

    async def _shake_hands(self) -> None:
        asked = mcp.HANDSHAKE_VERSIONS[0]
        ours = {"name": "tollhouse", "version": version("tollhouse")}
        hello = {"protocolVersion": asked, "capabilities": {}, "clientInfo": ours}
        agreed = (await self._ask("initialize", hello)).text("protocolVersion")
        if agreed not in mcp.VERSIONS:
            raise ManifestError(f"{self._url} speaks an unknown version of MCP, {quoted(agreed)}")
        self._headers["MCP-Protocol-Version"] = agreed
        ready = {"jsonrpc": "2.0", "method": "notifications/initialized"}
        (await self._session.post(self._url, json=ready, headers=self._headers)).release()

    async def _pages(self, params: Json) -> list[Json]:
        tools: list[Json] = []
        for _ in range(MAX_PAGES):
            page = await self._ask("tools/list", params)
            tools += (Fields(each, page.owner).members for each in page.get("tools", list) or [])
            cursor = page.text("nextCursor")
            if not cursor:
                return tools
            if cursor == params.get("cursor"):
                break
            params = params | {"cursor": cursor}
        raise ManifestError(f"{self._url} has a list of tools that does not end")

    async def _ask(self, method: str, params: Json) -> Fields:
        self._last_id += 1
        request = {"jsonrpc": "2.0", "id": self._last_id, "method": method, "params": params}
        async with self._session.post(self._url, json=request, headers=self._headers) as answer:
            self._url, self.path = str(answer.url), answer.url.raw_path
            if session_id := answer.headers.get("Mcp-Session-Id"):
                self._headers["Mcp-Session-Id"] = session_id
            said = f"{self._url} answered {method} with"
            if answer.status != 200:
                raise _Refused(f"{said} status {answer.status}")
            async with aclosing(_messages(answer)) as messages:
                async for text in messages:
                    try:
                        message = Fields(parse_json(text.decode(), MAX_DEPTH))
                    except (json.JSONDecodeError, UnicodeError, ManifestError) as error:
                        raise _Refused(f"{said} no JSON-RPC: {error}") from None
                    if "error" in message.members:
                        raise _Refused(f"{said} the error {quoted(message.members['error'])}")
                    if message.members.get("id") == self._last_id and "result" in message.members:
                        return Fields(message.members["result"], f"{self._url}: ", "result")
            raise _Refused(f"{said} no result")


async def _messages(answer: aiohttp.ClientResponse) -> AsyncGenerator[bytes, None]:
    """As they come, since a server may leave its stream open after the result."""
    if answer.content_type != "text/event-stream":
        yield b"".join([piece async for piece in pieces_of(answer)])
        return
    events = EventReader()
    async for piece in pieces_of(answer):
        for data in filter(bytes.strip, events.feed(piece)):
            yield data
