"""Lets the hub and a worker process call each other's objects over a socket pair.

A call to an `async def` method returns its result. Any other method is a message with no answer.
Both arrive in the order sent. Each end runs this same program, so pickle is safe between them.
"""

import asyncio
import inspect
import itertools
import pickle
import struct
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar, cast

from tollhouse.proxy.core.exchange import Refusal
from tollhouse.proxy.core.logs import log_bug
from tollhouse.proxy.core.tasks import Tasks

_LENGTH = struct.Struct("<I")
_RETURNED, _RAISED = "returned", "raised"

Served = TypeVar("Served")


class LinkError(Exception):
    """The other process has gone, or failed to do what was asked."""


class Link(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self, served: dict[str, object]) -> None:
        self.served = served
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._received = bytearray()
        self._outgoing: list[tuple[Any, ...]] = []
        self._numbers = itertools.count(1)
        self._asked: dict[int, asyncio.Future[Any]] = {}
        self._answering = Tasks()

    def remote(self, name: str, kind: type[Served]) -> Served:
        """A stand-in for the object that the other end serves under `name`."""
        methods: dict[str, Callable[..., object]] = {}
        for method, function in inspect.getmembers(kind, inspect.isfunction):
            if not method.startswith("_"):
                send = self._ask if inspect.iscoroutinefunction(function) else self._tell
                methods[method] = partial(send, name, method)
        return cast(Served, SimpleNamespace(**methods))

    def _tell(self, name: str, method: str, *arguments: object) -> None:
        self._send((0, name, method, arguments))

    async def _ask(self, name: str, method: str, *arguments: object) -> Any:
        if self.closed.done():
            raise LinkError("the other process has gone")
        number = next(self._numbers)
        answer = self._asked[number] = self._loop.create_future()
        self._send((number, name, method, arguments))
        try:
            return await answer
        finally:
            del self._asked[number]

    def _send(self, message: tuple[Any, ...]) -> None:
        if not self._outgoing:
            self._loop.call_soon(self._flush)
        self._outgoing.append(message)

    def _flush(self) -> None:
        messages, self._outgoing = self._outgoing, []
        if not self._transport.is_closing():
            frame = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
            self._transport.writelines((_LENGTH.pack(len(frame)), frame))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        while len(received) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
            if len(received) < end:
                return
            messages = pickle.loads(received[_LENGTH.size : end])
            del received[:end]
            for message in messages:
                self._dispatch(*message)

    def _dispatch(self, number: int, name: str, method: str, value: Any) -> None:
        if name in (_RETURNED, _RAISED):
            if (answer := self._asked.get(number)) and not answer.done():
                (answer.set_result if name == _RETURNED else answer.set_exception)(value)
        elif number:
            self._answering.start(self._answer(number, getattr(self.served[name], method), value))
        else:
            getattr(self.served[name], method)(*value)

    async def _answer(self, number: int, method: Callable[..., Any], arguments: Any) -> None:
        try:
            self._send((number, _RETURNED, "", await method(*arguments)))
        except Refusal as refusal:
            self._send((number, _RAISED, "", refusal))
        except Exception as error:
            log_bug(error)
            self._send((number, _RAISED, "", LinkError(type(error).__name__)))

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set_result(None)
        for answer in self._asked.values():
            if not answer.done():
                answer.set_exception(LinkError("the other process has gone"))

    def close(self) -> None:
        self._flush()
        self._transport.close()
