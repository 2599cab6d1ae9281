"""One worker's client of one app's MCP server.

A call goes in its caller's era of the protocol if the server speaks that, so that the result has
the shape which the caller expects. Nothing of the caller's message is sent but the arguments.
"""

import asyncio
import itertools
import re
import secrets
from collections.abc import Hashable
from functools import partial

import msgspec
from msgspec import Raw

from tollhouse.proxy.backends.mcp.channel import Address, Channel, Heard, OnProgress
from tollhouse.proxy.backends.mcp.sessions import ID_HEADER, Session, Sessions
from tollhouse.proxy.core.errors import AppFault, Refusal
from tollhouse.proxy.core.exchange import Request
from tollhouse.proxy.core.shares.heavy_work import json_weight
from tollhouse.wire import mcp
from tollhouse.wire.headers import render
from tollhouse.wire.mcp_headers import Mirror, mirrored, spelt

_IDENTITY = {"name": "tollhouse", "version": "1"}
_ENVELOPE = {mcp.VERSION_KEY: mcp.MODERN, mcp.CAPABILITIES_KEY: {}, mcp.CLIENT_KEY: _IDENTITY}
_HELLO: dict[str, object] = {
    "protocolVersion": mcp.HANDSHAKE_VERSIONS[0],
    "capabilities": {},
    "clientInfo": _IDENTITY,
}
_MODERN_LINES = b"MCP-Protocol-Version: %b\r\nMcp-Method: %%b\r\n" % mcp.MODERN.encode()
_VERSION = re.compile(rb'"([0-9-]{10})"')
_HANDSHAKE_SECONDS = 30
# The protocol says 404 for a session that has ended. The TypeScript SDK's examples say 400.
_UNKNOWN_SESSION = (404, 400)


class NoRoom(Exception):
    """For another session."""


class _NoHandshake(AppFault):
    """The server speaks only the era that has none."""


class McpClient:
    def __init__(self, address: Address, sessions: Sessions) -> None:
        self.heavy = address.heavy
        self._address = address
        self._sessions = sessions
        self._ids = map(f"{secrets.token_hex(8)}-{{}}".format, itertools.count())
        # What has been learnt of the server.
        self._speaks_modern: bool | None = None
        self._shakes_hands = True
        self._sessionless_lines: bytes | None = None

    async def call(
        self,
        request: Request,
        header_lines: bytes,
        name: str,
        arguments: bytes,
        mirrors: tuple[Mirror, ...],
        modern: bool,
        on_progress: OnProgress | None,
    ) -> Heard:
        """The tool runs at most once. Raises AppFault, NoRoom or Refusal."""
        channel, call_id = Channel(self._address, request, header_lines), next(self._ids)
        params: dict[str, object] = {"name": name, "arguments": Raw(arguments)}
        meta = {"progressToken": call_id} if on_progress else {}
        if modern and self._speaks_modern is None:
            self._speaks_modern = await self._discover(channel)
        if self._shakes_hands and not (modern and self._speaks_modern):
            if meta:
                params["_meta"] = meta
            if lines := self._sessionless_lines:
                return await channel.ask(lines, call_id, "tools/call", params, on_progress)
            context = request.context
            # Even one connection may carry strangers, so with no payer a session is for one call.
            key = context.payer and (self, context.party, context.asserted)
            try:
                return await self._call_in_session(key, channel, call_id, params, on_progress)
            except _NoHandshake:
                self._shakes_hands = False
        lines = _MODERN_LINES % b"tools/call" + b"Mcp-Name: %b\r\n" % spelt(name.encode())
        if mirrors:
            find = partial(mirrored, mirrors, arguments)
            found = await self.heavy.run(request.owner, json_weight(arguments), find)
            lines += render((each.header, spelt(text)) for each, text in found if text is not None)
        params["_meta"] = _ENVELOPE | meta
        return await channel.ask(lines, call_id, "tools/call", params, on_progress)

    async def _call_in_session(
        self,
        key: Hashable,
        channel: Channel,
        call_id: str,
        params: dict[str, object],
        on_progress: OnProgress | None,
    ) -> Heard:
        sessions = self._sessions
        while True:
            session = sessions.enter(key, channel, self._shake_hands)
            if session is None:
                raise NoRoom
            opening, lines, heard = session.opening, b"", None
            is_new = not opening.done()
            try:
                lines = await asyncio.shield(opening) if is_new else opening.result()
                heard = await channel.ask(lines, call_id, "tools/call", params, on_progress)
            finally:
                has_id = ID_HEADER in lines
                if not has_id or (heard and heard.status in _UNKNOWN_SESSION):
                    sessions.retire(session)
                if has_id and heard is None:  # in a session, hanging up stops nothing
                    sessions.errands.start(self._cancel(session, channel, call_id))
                else:
                    sessions.leave(session)
            # Either status comes before any tool runs, so the call may go again in a new session.
            if is_new or heard.status not in _UNKNOWN_SESSION:
                return heard

    async def _cancel(self, session: Session, channel: Channel, call_id: str) -> None:
        notice = {"method": mcp.CANCELLED, "params": {"requestId": call_id}}
        await channel.tell(session.opening.result(), notice)
        self._sessions.leave(session)

    async def _shake_hands(self, channel: Channel) -> bytes:
        """The header lines of every later request. Raises AppFault."""
        heard = await self._prepare(channel, b"", "initialize", _HELLO)
        said = heard.said
        if said and said.error and said.error.code == mcp.UNSUPPORTED_VERSION:
            raise _NoHandshake("the MCP server speaks no version that we do", reached=False)
        stated = said and said.result and said.result.get("protocolVersion")
        if not (version := _VERSION.fullmatch(bytes(stated or b""))):
            reason = f"the MCP server answered initialize with {heard.status} and no version"
            raise AppFault(reason, reached=False)
        ids = [(ID_HEADER, v) for name, v in heard.headers if name.lower() == ID_HEADER.lower()]
        lines = render([(b"MCP-Protocol-Version", version[1]), *ids[:1]])
        await channel.tell(lines, {"method": "notifications/initialized"})
        if not ids:
            self._sessionless_lines = lines
        return lines

    async def _discover(self, channel: Channel) -> bool | None:
        """None if the answer may be due to this caller or this moment, and not to the version."""
        lines = _MODERN_LINES % b"server/discover"
        heard = await self._prepare(channel, lines, "server/discover", {"_meta": _ENVELOPE})
        if heard.said and heard.said.result:
            versions = bytes(heard.said.result.get("supportedVersions", b""))
            return msgspec.json.encode(mcp.MODERN) in versions
        return False if heard.status in (200, 400, 404) else None

    async def _prepare(
        self, channel: Channel, lines: bytes, method: str, params: dict[str, object]
    ) -> Heard:
        """Whatever goes wrong here, no tool has been reached."""
        try:
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                return await channel.ask(lines, next(self._ids), method, params)
        except (AppFault, Refusal, TimeoutError) as error:
            why = error.message if isinstance(error, Refusal) else str(error) or "no answer"
            raise AppFault(f"the MCP server failed at {method}: {why}", reached=False) from None
