"""An MCP server on stdin and stdout, for hosts that know nothing of attestation or prices.

It lists the attested tools, and approves each price itself under limits from the command line.
Nothing that a host or its model sends is passed on but a tool's name and arguments, and whether it
wants progress.
"""

import asyncio
import concurrent.futures
import contextlib
import itertools
import re
import select
import threading
from collections.abc import Callable
from typing import Any, BinaryIO

import msgspec
from msgspec import UNSET, Raw, Struct

from tollhouse.attestation.errors import TollhouseError
from tollhouse.client.asynchronous import AsyncClient
from tollhouse.client.attestation import Attestation
from tollhouse.client.consent import Budget, Consent, Hold, Offer
from tollhouse.client.errors import ConsentRefused, OutcomeUnknown
from tollhouse.client.responses import Response
from tollhouse.client.streams import AsyncStream
from tollhouse.manifest.mcp_catalogue import Catalogue
from tollhouse.manifest.money import in_both_units
from tollhouse.wire import events, mcp
from tollhouse.wire.mcp import Id, Message, Result, RpcError, failure
from tollhouse.wire.price import credits_in, price_text
from tollhouse.wire.sizes import KIB, MIB

MAX_LINE_BYTES = 64 * MIB  # the most that a manager can be set to accept
MAX_OPEN_REQUESTS = 256
BUDGET_LEFT = "tollhouse/budget-left"

_MAX_ANSWER_BYTES = 400 * MIB  # the largest result, with every byte escaped
_REPRICED = ("approval_required", "approval_mismatch")
_ACCEPT = {"Accept": "application/json, text/event-stream"}

# Only `params` nests, so the id is among the plain members at one end of a message or the other.
_STRING = rb'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+"'
_PLAIN_MEMBER = rb"\s*%b\s*:\s*%b\s*" % (_STRING, _STRING)
_ID_MEMBER = rb'\s*"id"\s*:\s*(%b|-?(?:0|[1-9][0-9]*))\s*' % _STRING
_ID_AT_START = re.compile(rb"[^{\[]*\{(?:%b,)*?%b[,}]" % (_PLAIN_MEMBER, _ID_MEMBER))
_ID_AT_END = re.compile(rb",%b(?:,%b)*\}\s*\Z" % (_ID_MEMBER, _PLAIN_MEMBER))
_END_BYTES = 4 * KIB

Notify = Callable[[bytes], None]


class _Message(Struct):
    """From the manager. A result's values stay as they were written."""

    params: dict[str, Raw] | None = None  # of a notification
    result: dict[str, Raw] | None = None
    error: dict[str, Any] | str = ""

    @property
    def reason(self) -> str:
        return self.error if isinstance(self.error, str) else str(self.error.get("message"))


class Bridge:
    def __init__(
        self, client: AsyncClient, max_price: int, budget: int, note: Callable[[str], None]
    ) -> None:
        self._client = client
        self._budget = Budget(budget)
        self._consent = Consent(max_price=max_price, budget=self._budget)
        self._note = note
        self._numbers = itertools.count(1)
        self._known: tuple[object, Catalogue] | None = None

    async def attest(self) -> tuple[Attestation, Catalogue]:
        attestation = await self._client.attest()
        if (served := attestation.served) is None:
            raise TollhouseError("that is a manager's own address, which has no tools; name an app")
        identity = attestation.image_digest, attestation.manifest_hash
        if self._known is None or self._known[0] != identity:
            catalogue = Catalogue(served.manifest, served.name, attestation.image_digest or "")
            self._known = identity, catalogue
        return attestation, self._known[1]

    async def answer(self, message: Message, notify: Notify) -> Result:
        """Raises RpcError."""
        if message.modern:
            mcp.require_envelope(message)
            mcp.require_known_version(message)
        if message.method == "tools/call":
            return await self._call(message, notify)
        try:
            return (await self.attest())[1].answer(message)
        except TollhouseError as error:
            raise RpcError(mcp.INTERNAL_ERROR, str(error)) from None

    async def _call(self, message: Message, notify: Notify) -> Result:
        try:
            result = await self._attempt(message, notify)
            if _stated(result, mcp.REFUSAL) in _REPRICED:  # again, under the list attested now
                result = await self._attempt(message, notify)
            return result
        except ConsentRefused as refusal:
            self._note(str(refusal))
            text = f"{refusal}. Nothing was charged. Only the user can change these limits."
            return failure(text, {mcp.REFUSAL: "over_limit", mcp.ASKED_PRICE: refusal.rule.text})
        except OutcomeUnknown as error:
            self._note(str(error))
            text = f"{error}. The call may have run, and may have been charged."
            return failure(text, {mcp.REFUSAL: "outcome_unknown"})
        except TollhouseError as error:
            self._note(str(error))
            return failure(f"{error}. Nothing was sent or charged.", {mcp.REFUSAL: "not_sent"})

    async def _attempt(self, message: Message, notify: Notify) -> Result:
        attestation, catalogue = await self.attest()
        tool, name = catalogue.find(message), message.params.name or ""
        number, token = next(self._numbers), message.progress_token
        meta: dict[str, object] = {"progressToken": token} if token else {}
        params = {
            "name": catalogue.first_release_names.get(name, name),  # which any manager knows
            "arguments": Raw(message.arguments()),
            "_meta": meta,
        }
        hold = None
        if tool.price:
            hold = await self._consent.approve(Offer(tool, tool.price.most, attestation), number)
            meta[mcp.APPROVED] = tool.price.text
        call = {"jsonrpc": "2.0", "id": number, "method": "tools/call", "params": params}
        result = await self._send(call, hold, notify)

        if charged := credits_in(_stated(result, mcp.CHARGED)):
            left, call_id = self._budget.remaining, _stated(result, mcp.CALL_ID)
            result["_meta"][BUDGET_LEFT] = price_text(left)
            cost = in_both_units(charged)
            self._note(f"{tool.name}: charged {cost}, call {call_id}; {left} left")
        return result

    async def _send(self, call: object, hold: Hold | None, notify: Notify) -> Result:
        # With an idempotency key, a call that the host gives up on would run on and be charged.
        try:
            async with self._client.stream("POST", mcp.PATH, json=call, headers=_ACCEPT) as answer:
                if answer.headers.get("Content-Type") == events.MEDIA_TYPE.decode():
                    result = await _relay_progress(answer, notify)
                else:
                    result = _result_in(await answer.read(_MAX_ANSWER_BYTES))
        except RecursionError:
            if hold:
                hold.unknown()
            raise OutcomeUnknown("the answer is nested too deeply to be read", None) from None
        except BaseException as error:
            unsent = isinstance(error, TollhouseError) and not isinstance(error, OutcomeUnknown)
            if hold:
                (hold.not_charged if unsent else hold.unknown)()
            raise
        if hold and (charged := credits_in(_stated(result, mcp.CHARGED))):
            hold.charged(charged, replayed=False)
        elif hold:
            hold.not_charged()
        return result


async def _relay_progress(answer: AsyncStream, notify: Notify) -> Result:
    """Reads a stream, whose last message is the result."""
    reader, result = events.EventReader(), None
    async for piece in answer:
        for text in reader.feed(piece):
            message = msgspec.json.decode(text, type=_Message)
            if message.params:
                notify(text)
            else:
                result = _result_of(message, None)
    if result is None:
        raise OutcomeUnknown("the answer ended before its result", None)
    return result


def _result_in(response: Response) -> Result:
    try:
        message = msgspec.json.decode(response.body, type=_Message)
    except ValueError:
        message = _Message(error=response.error)
    return _result_of(message, response.refusal)


def _result_of(message: _Message, refusal: str | None) -> Result:
    if not message.result:
        return failure(message.reason, {mcp.REFUSAL: refusal})
    result: Result = message.result
    if "_meta" in result:
        result["_meta"] = msgspec.json.decode(result["_meta"], type=dict[str, Raw])
    return result


def _stated(result: Result, key: str) -> str:
    """One of the manager's texts in `_meta`, which no app can write."""
    value = result.get("_meta", {}).get(key)
    return str(msgspec.json.decode(value) if isinstance(value, Raw) else value or "")


def _id_in(line: bytes) -> Raw | None:
    """Of a message that cannot be read. Without it, the host would wait for ever."""
    found = _ID_AT_START.match(line[:_END_BYTES]) or _ID_AT_END.search(line[-_END_BYTES:])
    return Raw(found[1].decode(errors="replace")) if found else None


class Stdio:
    """One message on each line, with any number of requests open at once."""

    def __init__(self, bridge: Bridge, source: BinaryIO, sink: BinaryIO) -> None:
        self._bridge = bridge
        self._source = source
        self._sink = sink
        self._open: dict[Id, asyncio.Task[None]] = {}
        self._tasks = asyncio.TaskGroup()

    async def run(self) -> None:
        """Until the input ends and its requests are answered, or nobody is left to read."""
        loop = asyncio.get_running_loop()
        lines = asyncio.Queue[bytes](maxsize=1)

        def deliver(line: bytes) -> None:
            with contextlib.suppress(RuntimeError, concurrent.futures.CancelledError):  # at exit
                asyncio.run_coroutine_threadsafe(lines.put(line), loop).result()

        threading.Thread(target=self._read, args=(deliver,), daemon=True).start()
        try:
            async with self._tasks:
                while line := await lines.get():
                    if not line.isspace():
                        self._receive(line)
                while self._open:
                    if self._reader_has_gone():
                        raise BrokenPipeError
                    await asyncio.wait(self._open.values(), timeout=0.05)
        except* BrokenPipeError:
            pass  # the open calls have been cancelled, and hanging up before an answer is free

    def _read(self, deliver: Callable[[bytes], None]) -> None:
        try:
            while line := self._source.readline(MAX_LINE_BYTES + 1):
                rest, end = line, b""
                while rest and not rest.endswith(b"\n"):  # of one that is too long, keep the end
                    rest = self._source.readline(MIB)
                    end = (end + rest)[-_END_BYTES:]
                deliver(line + end)
        finally:
            deliver(b"")

    def _reader_has_gone(self) -> bool:
        poll = select.poll()
        poll.register(self._sink, select.POLLERR | select.POLLHUP)
        return bool(poll.poll(0))

    def _receive(self, line: bytes) -> None:
        message = None
        try:
            if len(line) > MAX_LINE_BYTES:
                reason = f"the message exceeds {MAX_LINE_BYTES} bytes"
                raise RpcError(mcp.INVALID_REQUEST, reason)
            message = mcp.read_message(line)
            if message.id is UNSET:
                self._notice(message)
            elif message.id in self._open:
                raise RpcError(mcp.INVALID_REQUEST, "a request with that id is still open")
            elif len(self._open) >= MAX_OPEN_REQUESTS:
                reason = f"{MAX_OPEN_REQUESTS} requests are open already"
                raise RpcError(mcp.INTERNAL_ERROR, reason)
            else:
                self._start(message.id, message)
        except RpcError as error:
            self._write(error.render(message.id if message else _id_in(line)))

    def _notice(self, message: Message) -> None:
        cancelled = message.params.request_id
        if message.method == mcp.CANCELLED and cancelled in self._open:
            self._open[cancelled].cancel()

    def _start(self, request_id: Id, message: Message) -> None:
        task = self._open[request_id] = self._tasks.create_task(self._answer(message))
        task.add_done_callback(lambda _: self._open.pop(request_id))

    async def _answer(self, message: Message) -> None:
        try:
            self._write(message.answer(await self._bridge.answer(message, self._write)))
        except RpcError as error:
            self._write(error.render(message.id))

    def _write(self, line: bytes) -> None:
        self._sink.write(events.one_line(line) + b"\n")
        self._sink.flush()
