"""Requests to an app's MCP server in one caller's name, and the reading of their answers."""

import asyncio
import contextlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import msgspec
from msgspec import Struct

from tollhouse.proxy.backends.mcp.messages import Members, Said, read_said
from tollhouse.proxy.core.errors import AppFault, Refusal
from tollhouse.proxy.core.exchange import Answer, Backend, Request, gather
from tollhouse.proxy.core.memory_budget import MESSAGE_COPIES, count_buffered
from tollhouse.proxy.core.shares.heavy_work import HeavyWork, json_weight
from tollhouse.wire import events, mcp
from tollhouse.wire.headers import media_of, media_type_in
from tollhouse.wire.sizes import MIB

OnProgress = Callable[[Members], None]

# Of the caller's headers, those that would speak for us in the protocol or choose the method.
_WITHHELD = re.compile(
    rb"\n(?i:(?:host|origin|accept|accept[-_]encoding):|content[-_]|mcp[-_]|last[-_]event[-_]id"
    rb"|x[-_](?:http[-_])?method)[^\n]*"
)
_OURS = (
    b"Accept: application/json, text/event-stream\r\nAccept-Encoding: identity\r\n"
    b"Content-Type: application/json\r\n"
)
_PROTOCOL_BYTES = MIB  # of any answer but a tool's
_NOTICE_SECONDS = 5
_LAST_CHUNK_SECONDS = 0.05  # a stream's end follows its result, and keeps its connection usable


@dataclass(frozen=True, slots=True)
class Address:
    backend: Backend
    host_line: bytes
    path: str
    heavy: HeavyWork
    result_bytes: int


class Heard(Struct, gc=False):
    status: int
    headers: list[tuple[bytes, bytes]]
    said: Said | None  # the response to our request
    text: bytes = b""  # the body, unless it was a stream


class Channel:
    """It may outlive the call that made it, so it keeps nothing of that call's body."""

    __slots__ = ("_address", "_context", "_leg", "_lines", "_peer", "owner")

    def __init__(self, address: Address, request: Request, header_lines: bytes) -> None:
        self.owner = request.owner
        self._address = address
        self._peer, self._context, self._leg = request.peer, request.context, request.leg
        self._lines = _WITHHELD.sub(b"", b"\n" + header_lines)[1:] + address.host_line + _OURS

    async def tell(self, lines: bytes, message: Mapping[str, object] | None) -> None:
        """Sends what needs no answer, as best it can. With no message, it ends the session."""
        body = msgspec.json.encode({"jsonrpc": "2.0", **message}) if message else b""
        request = self._request("POST" if message else "DELETE", body)
        with contextlib.suppress(AppFault, TimeoutError):
            async with asyncio.timeout(_NOTICE_SECONDS):
                answer = await self._address.backend.send(request, self._lines + lines)
                with contextlib.closing(answer):
                    await _let_end(answer)

    async def ask(
        self,
        lines: bytes,
        request_id: str,
        method: str,
        params: dict[str, object],
        on_progress: OnProgress | None = None,
    ) -> Heard:
        """`lines` are the protocol's own. Raises AppFault or Refusal."""
        message = {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}
        request = self._request("POST", msgspec.json.encode(message))
        is_call, address = method == "tools/call", self._address
        room = _Room(address.result_bytes, request) if is_call else _Room(_PROTOCOL_BYTES, None)
        answer = await address.backend.send(request, self._lines + lines)
        try:
            heard = Heard(answer.status, answer.headers, None)
            if media_type_in(media_of(answer.headers)[0]) == events.MEDIA_TYPE:
                heard.said = await self._listen(answer, lines, request_id, room, on_progress)
                return heard
            heard.text = text = await gather(answer, room.add)
        finally:
            answer.close()
        said = await address.heavy.run(self.owner, json_weight(text), partial(read_said, text))
        heard.said = said if said and _responds(said, request_id) else None
        return heard

    async def _listen(
        self,
        answer: Answer,
        lines: bytes,
        request_id: str,
        room: "_Room",
        on_progress: OnProgress | None,
    ) -> Said | None:
        reader = events.EventReader()
        while True:
            piece, last = answer.take(), answer.complete
            weight = reader.held_bytes + json_weight(piece, b"{[,:\r\n")
            read = partial(_messages, reader, piece, room)
            for said in await self._address.heavy.run(self.owner, weight, read):
                if _responds(said, request_id):
                    await _let_end(answer)
                    return said
                if said.method and said.id is not None:  # or the tool would wait for ever
                    await self.tell(lines, _response_to(said))
                elif on_progress and said.method == mcp.PROGRESS and said.params:
                    on_progress(said.params)
            if last:
                return None
            await answer.wait()

    def _request(self, method: str, body: bytes) -> Request:
        return Request(method, self._address.path, (), body, self._peer, self._context, self._leg)


class _Room:
    """Bounds one message, and counts the largest of an answer against its caller's share."""

    __slots__ = ("_largest", "_limit", "_request")

    def __init__(self, limit: int, request: Request | None) -> None:
        self._limit = limit
        self._request = request
        self._largest = 0

    def add(self, size: int) -> None:
        self.hold(self._largest + size)

    def hold(self, size: int) -> None:
        if size > self._limit:
            raise Refusal(502, "result_too_large", f"the tool's answer exceeds {self._limit} bytes")
        if size > self._largest:
            grown, self._largest = size - self._largest, size
            if self._request:
                count_buffered(self._request, MESSAGE_COPIES * grown)


def _messages(reader: events.EventReader, piece: bytes, room: _Room) -> list[Said]:
    texts = reader.feed(piece)
    room.hold(max([reader.held_bytes, *map(len, texts)]))
    return [said for text in texts if (said := read_said(text))]


def _responds(said: Said, request_id: str) -> bool:
    """An error may have no id, if the server could not read ours."""
    return not said.method and (said.id == request_id or (said.id is None and bool(said.error)))


def _response_to(said: Said) -> dict[str, object]:
    if said.method == "ping":
        return {"id": said.id, "result": {}}
    error = {"code": mcp.METHOD_NOT_FOUND, "message": "requests to the caller are not relayed"}
    return {"id": said.id, "error": error}


async def _let_end(answer: Answer) -> None:
    if not answer.complete:
        with contextlib.suppress(AppFault, TimeoutError):
            async with asyncio.timeout(_LAST_CHUNK_SECONDS):
                while not answer.complete:
                    answer.take()
                    await answer.wait()
    answer.take()
