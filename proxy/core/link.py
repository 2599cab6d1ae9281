"""Carries messages between the hub and a worker process, over a socket pair.

A `Remote` declares the messages of one Protocol, and only those are served. They take effect in the
order sent. Each is encoded and handled apart, so that one which fails takes no other with it. Both
ends run this same program, so pickle is safe between them.
"""

import asyncio
import itertools
import pickle
import struct
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import msgspec

from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.core.logs import log_bug
from tollhouse.proxy.core.together import Together

_LENGTH = struct.Struct("<I")
_EACH = "each "  # before the name of a message that carries the arguments of many

P = ParamSpec("P")
Result = TypeVar("Result")


class PeerGone(Exception):
    """The other process has ended. What was asked of it may or may not have been done."""


class CallFailed(Exception):
    """The other process lives, but raised while it did what was asked."""


class _Frame(msgspec.Struct, array_like=True, tag=True, gc=False):
    pass


class _Ask(_Frame):
    number: int
    message: str
    arguments: bytes


class _Tell(_Frame):
    message: str
    arguments: bytes


class _Cancel(_Frame):
    number: int


class _Outcome(_Frame):
    number: int
    raised: bool
    value: bytes


_FRAMES = msgspec.msgpack.Decoder(list[_Ask | _Tell | _Cancel | _Outcome])


class Link(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._served: dict[str, Callable[..., Any]] = {}
        self._received = bytearray()
        self._outgoing: list[_Frame] = []
        self._numbers = itertools.count()
        self._asked: dict[int, asyncio.Future[_Outcome | None]] = {}
        self._answering: dict[int, asyncio.Task[None]] = {}
        self._together: dict[str, Together[Any, Any]] = {}

    def serve(self, declared: type["Remote"], implementation: object) -> None:
        for name, sender in vars(declared).items():
            if message := _DECLARED.get(sender) if callable(sender) else None:
                self._served[message] = method = getattr(implementation, name)
                self._served[_EACH + message] = partial(_each, method)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    # Sending.

    def tell(self, message: str, arguments: object) -> None:
        self._send(_Tell(message, _pickled(arguments)))

    async def ask(self, message: str, arguments: object) -> Any:
        """Raises PeerGone, CallFailed or the other end's Refusal. Cancellation crosses too."""
        if self.closed.done():
            raise PeerGone
        number = next(self._numbers)
        self._send(_Ask(number, message, _pickled(arguments)))
        answered = self._asked[number] = self._loop.create_future()
        try:
            outcome = await answered
        except asyncio.CancelledError:
            self._send(_Cancel(number))
            raise
        finally:
            del self._asked[number]
        if outcome is None:
            raise PeerGone
        if outcome.raised:
            raise pickle.loads(outcome.value)
        return pickle.loads(outcome.value)

    def ask_together(self, message: str, positional: object) -> asyncio.Future[Any]:
        if message not in self._together:
            self._together[message] = Together(lambda all: self.ask(_EACH + message, ((all,), {})))
        return self._together[message].ask(positional)

    def _send(self, frame: _Frame) -> None:
        if not self._outgoing:
            self._loop.call_soon(self._flush)
        self._outgoing.append(frame)

    def _flush(self) -> None:
        frames, self._outgoing = self._outgoing, []
        if frames and not self._transport.is_closing():
            packet = msgspec.msgpack.encode(frames)
            self._transport.writelines((_LENGTH.pack(len(packet)), packet))

    # Receiving.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        while len(received) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
            if len(received) < end:
                return
            frames = _FRAMES.decode(received[_LENGTH.size : end])
            del received[:end]
            for frame in frames:
                self._receive(frame)

    def _receive(self, frame: _Ask | _Tell | _Cancel | _Outcome) -> None:
        """Only schedules, so that every kind of frame takes effect in its turn."""
        if isinstance(frame, _Outcome):
            if (answered := self._asked.get(frame.number)) and not answered.done():
                answered.set_result(frame)
        elif isinstance(frame, _Ask):
            self._answering[frame.number] = self._loop.create_task(self._answer(frame))
        elif isinstance(frame, _Tell):
            self._loop.call_soon(self._hear, frame)
        elif task := self._answering.get(frame.number):
            self._loop.call_soon(task.cancel)

    def _hear(self, told: _Tell) -> None:
        try:
            self._handle(told)
        except Exception as error:
            # Nobody waits to learn of this, and the two ends now disagree: the worker must go.
            log_bug(error)
            self.close()

    async def _answer(self, asked: _Ask) -> None:
        try:
            self._send(_Outcome(asked.number, False, _pickled(await self._handle(asked))))
        except Refusal as refusal:
            self._send(_Outcome(asked.number, True, _pickled(refusal)))
        except BaseException as error:  # whatever it is, the asker must not wait for ever
            self._send(_Outcome(asked.number, True, _pickled(CallFailed(type(error).__name__))))
            if not isinstance(error, Exception):
                raise
            log_bug(error)
        finally:
            del self._answering[asked.number]

    def _handle(self, frame: _Ask | _Tell) -> Any:
        positional, named = pickle.loads(frame.arguments)
        return self._served[frame.message](*positional, **named)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set_result(None)
        for answered in self._asked.values():
            if not answered.done():
                answered.set_result(None)
        for task in self._answering.values():
            self._loop.call_soon(task.cancel)


async def _each(
    method: Callable[..., Awaitable[object]], calls: list[tuple[object, ...]]
) -> list[object]:
    results = []
    for positional in calls:
        try:
            results.append(await method(*positional))
        except Refusal as refusal:
            results.append(refusal)
    return results


def _pickled(value: object) -> bytes:
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)


class Remote:
    """Stands for an object at the other end. A subclass lists its methods with `ask` and `tell`."""

    def __init__(self, link: Link) -> None:
        self.link = link


_DECLARED: dict[object, str] = {}  # the message that each such method sends


def ask(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, Result]],
) -> Callable[Concatenate[Remote, P], Coroutine[Any, Any, Result]]:
    def send(self: Remote, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, Result]:
        return self.link.ask(method.__qualname__, (args, kwargs))

    _DECLARED[send] = method.__qualname__
    return send


def ask_together(
    method: Callable[Concatenate[Any, P], Awaitable[Result]],
) -> Callable[Concatenate[Remote, P], Awaitable[Result]]:
    """For what every call asks, by position, and never waits. A turn's cross as one message."""

    def send(self: Remote, /, *args: P.args, **kwargs: P.kwargs) -> Awaitable[Result]:
        return self.link.ask_together(method.__qualname__, args)

    _DECLARED[send] = method.__qualname__
    return send


def tell(method: Callable[Concatenate[Any, P], None]) -> Callable[Concatenate[Remote, P], None]:
    def send(self: Remote, /, *args: P.args, **kwargs: P.kwargs) -> None:
        self.link.tell(method.__qualname__, (args, kwargs))

    _DECLARED[send] = method.__qualname__
    return send
