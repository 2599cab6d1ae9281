"""An MCP server on stdin and stdout, for hosts that know nothing of attestation or prices.

It lists the attested tools, and approves each price itself under limits from the command line.
Nothing that a host or its model sends is passed on but a tool's name and arguments.
"""

import asyncio
import concurrent.futures
import contextlib
import itertools
import select
import threading
from collections.abc import Callable
from typing import Any, BinaryIO

import msgspec
from msgspec import UNSET, Struct

from tollhouse.attestation.errors import TollhouseError
from tollhouse.client.asynchronous import AsyncClient
from tollhouse.client.attestation import Attestation
from tollhouse.client.consent import Budget, Consent, Hold, Offer
from tollhouse.client.errors import ConsentRefused, OutcomeUnknown
from tollhouse.client.responses import Response
from tollhouse.manifest.mcp_catalogue import Catalogue
from tollhouse.manifest.money import in_both_units
from tollhouse.wire import mcp
from tollhouse.wire.mcp import Id, Message, Result, RpcError, failure
from tollhouse.wire.price import price_text
from tollhouse.wire.sizes import MIB

MAX_LINE_BYTES = 64 * MIB  # the most that a manager can be set to accept
MAX_OPEN_REQUESTS = 256
BUDGET_LEFT = "tollhouse/budget-left"

_MAX_ANSWER_BYTES = 400 * MIB  # the largest result, with every byte escaped
_REPRICED = ("approval_required", "approval_mismatch")


class _Answer(Struct):
    result: Result | None = None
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

    async def answer(self, message: Message) -> Result:
        """Raises RpcError."""
        if message.modern:
            mcp.require_envelope(message)
            mcp.require_known_version(message)
        if message.method == "tools/call":
            return await self._call(message)
        try:
            return (await self.attest())[1].answer(message)
        except TollhouseError as error:
            raise RpcError(mcp.INTERNAL_ERROR, str(error)) from None

    async def _call(self, message: Message) -> Result:
        try:
            result = await self._attempt(message)
            if result.get("_meta", {}).get(mcp.REFUSAL) in _REPRICED:
                result = await self._attempt(message)  # under the price list that is attested now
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

    async def _attempt(self, message: Message) -> Result:
        attestation, catalogue = await self.attest()
        tool = catalogue.find(message)
        number = next(self._numbers)
        params: dict[str, object] = {
            "name": message.params.name,
            "arguments": msgspec.Raw(message.arguments()),
        }
        hold = None
        if tool.price:
            hold = await self._consent.approve(Offer(tool, tool.price.most, attestation), number)
            params["_meta"] = {mcp.APPROVED: tool.price.text}
        call = {"jsonrpc": "2.0", "id": number, "method": "tools/call", "params": params}
        response = await self._send(call, hold)

        try:
            answer = msgspec.json.decode(response.body, type=_Answer)
        except ValueError:
            answer = _Answer(error=response.error)
        result = answer.result or failure(answer.reason, {mcp.REFUSAL: response.refusal})
        if response.charged:
            left = self._budget.remaining
            result["_meta"][BUDGET_LEFT] = price_text(left)
            cost = in_both_units(response.charged)
            self._note(f"{tool.name}: charged {cost}, call {response.call_id}; {left} left")
        return result

    async def _send(self, call: object, hold: Hold | None) -> Response:
        # With an idempotency key, a call that the host gives up on would run on and be charged.
        try:
            response = await self._client.request(
                "POST", mcp.PATH, json=call, max_bytes=_MAX_ANSWER_BYTES
            )
        except BaseException as error:
            unsent = isinstance(error, TollhouseError) and not isinstance(error, OutcomeUnknown)
            if hold:
                (hold.not_charged if unsent else hold.unknown)()
            raise
        if hold and response.charged:
            hold.charged(response.charged, replayed=False)
        elif hold:
            hold.not_charged()
        return response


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
                deliver(line)
                while line and not line.endswith(b"\n"):  # the rest of one that is too long
                    line = self._source.readline(MIB)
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
            self._write(error.render(message.id if message else None))

    def _notice(self, message: Message) -> None:
        cancelled = message.params.request_id
        if message.method == "notifications/cancelled" and cancelled in self._open:
            self._open[cancelled].cancel()

    def _start(self, request_id: Id, message: Message) -> None:
        task = self._open[request_id] = self._tasks.create_task(self._answer(message))
        task.add_done_callback(lambda _: self._open.pop(request_id))

    async def _answer(self, message: Message) -> None:
        try:
            self._write(message.answer(await self._bridge.answer(message)))
        except RpcError as error:
            self._write(error.render(message.id))

    def _write(self, line: bytes) -> None:
        self._sink.write(line + b"\n")
        self._sink.flush()
