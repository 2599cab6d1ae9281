"""The app's answer as a tool's result.

A result is one JSON document, so the answer is read to its end and converted before the gate sees
its status. One that cannot be delivered thus never counts as a success: it earns no fee, and is not
kept for a retry that would be charged for it.
"""

import contextlib
import re
from functools import partial
from typing import Protocol

import msgspec

from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.core.exchange import (
    Answer,
    Backend,
    Reply,
    ReplyFilter,
    Request,
    WholeAnswer,
    gather,
)
from tollhouse.proxy.core.memory_budget import MESSAGE_COPIES, count_buffered
from tollhouse.proxy.core.shares.heavy_work import HeavyWork, json_weight
from tollhouse.wire import mcp
from tollhouse.wire.headers import JSON, NO_STORE, Headers, media_of, media_type_in
from tollhouse.wire.mcp import Message, Result, failure
from tollhouse.wire.sizes import KIB, MIB
from tollhouse.wire.strict_json import rewritten

_ERROR_BYTES = 16 * KIB
_STRUCTURED_BYTES = MIB  # a larger object is not worth sending twice
_PICTURES = frozenset((b"image/png", b"image/jpeg", b"image/gif", b"image/webp"))
_BINARY = re.compile(
    rb"(image|audio|video|font|model)/[\w.-]+"
    rb"|application/(pdf|octet-stream|zip|gzip|wasm|cbor|msword|x-tar|x-protobuf|vnd\.[\w.-]+)"
)
# As the gate spells them. An app's own copies are gone by the time that we look.
_META_OF_HEADERS = {
    b"X-Billing-Charged": mcp.CHARGED,
    b"X-Billing-Usage": mcp.USAGE,
    b"X-Billing-Call-Id": mcp.CALL_ID,
    b"X-Billing-Receipt": mcp.RECEIPT,
    b"Idempotent-Replayed": mcp.REPLAYED,
}


class ResultBackend(Backend, Protocol):
    async def take(self, request: Request, status: int, headers: Headers, body: bytes) -> Result:
        """The result that its answer, or a kept one, makes."""


class Gathering:
    """The Backend of one call. It hands on only whole answers that make a result."""

    __slots__ = ("_backend", "_heavy", "_limit", "_result")

    def __init__(self, backend: Backend, heavy: HeavyWork, limit: int) -> None:
        self._result: Result | None = None
        self._backend = backend
        self._heavy = heavy
        self._limit = limit

    async def send(self, request: Request, header_lines: bytes) -> Answer:
        answer = await self._backend.send(request, header_lines)
        status, headers = answer.status, answer.headers
        try:
            body = await self._whole(request, answer)
        finally:
            answer.close()
        self._result = await self._convert(request, status, headers, body)
        return WholeAnswer(status, headers, body)

    async def take(self, request: Request, status: int, headers: Headers, body: bytes) -> Result:
        """Only a replay, which comes from the store, is converted now and may be refused."""
        result, self._result = self._result, None
        return result or await self._convert(request, status, headers, body)

    async def _convert(
        self, request: Request, status: int, headers: Headers, body: bytes
    ) -> Result:
        convert = partial(_encoded_result, status, headers, body)
        result = await self._heavy.run(request.owner, json_weight(body), convert)
        # The body is counted already, with the two copies that encoding may have made longer.
        count_buffered(request, 2 * max(0, sum(map(len, result.values())) - len(body)))
        return result

    async def _whole(self, request: Request, answer: Answer) -> bytes:
        room = self._limit

        def count(size: int) -> None:
            nonlocal room
            if (room := room - size) < 0:
                raise _undeliverable("result_too_large", f"exceeds {self._limit} bytes")
            count_buffered(request, MESSAGE_COPIES * size)

        return await gather(answer, count)

    def close(self) -> None:
        return


class ResultReply(ReplyFilter):
    """Sends the result inside `send`, so the fee follows its delivery as on any other call."""

    def __init__(
        self, inner: Reply, request: Request, message: Message, backend: ResultBackend
    ) -> None:
        super().__init__(inner)
        self._request = request
        self._message = message
        self._backend = backend
        self.answered = False  # if so, it is too late for a refusal

    async def send(
        self, status: int, headers: Headers, body: bytes, more: bool = False, reason: bytes = b""
    ) -> None:
        result = await self._backend.take(self._request, status, headers, body)
        billing = [header for header in headers if header[0] in _META_OF_HEADERS]
        if billing:
            result["_meta"] = result.get("_meta", {}) | {
                _META_OF_HEADERS[name]: True if value == b"true" else value.decode()
                for name, value in billing
            }
        answer = self._message.answer(result)
        del result  # or it would stay in memory for as long as the caller takes to read
        self.answered = True
        await self._inner.send(200, [JSON, NO_STORE, *billing], answer)


def _encoded_result(status: int, headers: Headers, body: bytes) -> Result:
    members = tool_result(status, headers, body).items()
    return {k: v if k == "_meta" else msgspec.Raw(msgspec.json.encode(v)) for k, v in members}


def tool_result(status: int, headers: Headers, body: bytes) -> Result:
    """The status alone says whether the tool failed. Nothing of the app's reaches `_meta`."""
    content_type, encoded = media_of(headers)
    media_type = media_type_in(content_type)
    if not 200 <= status < 300:
        said = "" if encoded else body[:_ERROR_BYTES].decode(errors="replace").strip()
        text = f"the tool answered {status}" + (f": {said}" if said else "")
        return failure(text, {mcp.STATUS: status})
    if not body:
        return {"content": [], "isError": False}
    if encoded:
        raise _undeliverable("result_encoded", "is compressed, though we asked that it not be")
    if _BINARY.fullmatch(media_type):
        return {"content": [_binary(media_type, body)], "isError": False}
    try:
        result = {"content": [{"type": "text", "text": body.decode()}], "isError": False}
    except UnicodeDecodeError:
        raise _undeliverable("result_not_text", "is neither UTF-8 nor of a binary type") from None
    if len(body) <= _STRUCTURED_BYTES and body.lstrip().startswith(b"{"):
        # What a client's parser might reject stays text, or it would lose a result it paid for.
        with contextlib.suppress(ValueError):
            result["structuredContent"] = rewritten(body)
    return result


def _binary(media_type: bytes, body: bytes) -> dict[str, object]:
    """Bytes are written as base64."""
    if media_type in _PICTURES or media_type.startswith(b"audio/"):
        kind = media_type.partition(b"/")[0].decode()
        return {"type": kind, "mimeType": media_type.decode(), "data": body}
    resource = {"uri": "tollhouse://result", "mimeType": media_type.decode(), "blob": body}
    return {"type": "resource", "resource": resource}


def _undeliverable(code: str, what: str) -> Refusal:
    message = f"the tool's answer {what}, so MCP cannot carry it; call the tool's own endpoint"
    return Refusal(502, code, message)
