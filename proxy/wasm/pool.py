"""One app's runner processes in one worker, and the calls that wait for them."""

import asyncio
import signal
from dataclasses import dataclass
from subprocess import DEVNULL
from typing import Any

import msgspec

from tollhouse.proxy.exchange import AppFault
from tollhouse.proxy.logs import log
from tollhouse.proxy.wasm.wire import ANSWER, CALL, Guest, child_command, failure

MAX_WAITING_CALLS = 256
MAX_WAITING_BYTES = 64 * 1024 * 1024
SPARE_SECONDS = 60  # how long a runner other than the last is kept without work

Outcome = tuple[int, bytes]  # an HTTP status and body

BUSY: Outcome = (
    503,
    failure("app_busy", "the app is running as many calls as it may: retry shortly"),
)


@dataclass(eq=False, slots=True)
class _Call:
    message: bytes
    outcome: asyncio.Future[Outcome]

    def settle(self, outcome: Outcome | AppFault) -> None:
        if self.outcome.done():  # its caller has left
            return
        if isinstance(outcome, AppFault):
            self.outcome.set_exception(outcome)
        else:
            self.outcome.set_result(outcome)


class Pool:
    """Starts runners as calls need them. A call is sent to one runner, once."""

    def __init__(self, app: str, guest: Guest, size: int) -> None:
        self.app = app
        self.guest = guest
        self._size = size
        self._loop = asyncio.get_running_loop()
        self._runners: set[_Runner] = set()
        self._idle: list[_Runner] = []
        self._waiting: dict[_Call, None] = {}  # in order of arrival
        self._waiting_bytes = 0
        self._closed = False
        self._trimmer = self._loop.call_later(SPARE_SECONDS, self._trim)

    async def call(self, function: int, credits: int, body: bytes) -> Outcome:
        """Raises AppFault. If cancelled, a call that has begun runs on and is thrown away."""
        call = _Call(CALL.pack(function, credits, len(body)) + body, self._loop.create_future())
        if self._closed:
            raise AppFault("the app is not running", reached=False)
        if self._idle:
            self._idle.pop().run(call)
            return await call.outcome
        if len(self._waiting) >= MAX_WAITING_CALLS or self._waiting_bytes >= MAX_WAITING_BYTES:
            return BUSY
        self._waiting[call] = None
        self._waiting_bytes += len(call.message)
        self._grow()
        try:
            return await call.outcome
        finally:
            self._dequeue(call)

    def close(self) -> None:
        self._closed = True
        self._trimmer.cancel()
        self._fail_waiting("the app was stopped")
        for runner in list(self._runners):
            runner.stop()

    def offer(self, runner: "_Runner") -> None:
        """The runner is free."""
        while self._waiting:
            call = next(iter(self._waiting))
            self._dequeue(call)
            if not call.outcome.done():
                runner.run(call)
                return
        runner.idle_since = self._loop.time()
        self._idle.append(runner)

    def lose(self, runner: "_Runner", why: str) -> None:
        self._runners.discard(runner)
        if runner in self._idle:
            self._idle.remove(runner)
        if runner.ready:
            self._grow()
        elif not self._runners:  # another start would fail in the same way, and so on for ever
            self._fail_waiting(why)

    def _grow(self) -> None:
        starting = sum(not runner.ready for runner in self._runners)
        if len(self._waiting) > starting and len(self._runners) < self._size:
            self._runners.add(_Runner(self))

    def _dequeue(self, call: _Call) -> None:
        if call in self._waiting:
            del self._waiting[call]
            self._waiting_bytes -= len(call.message)

    def _fail_waiting(self, why: str) -> None:
        for call in list(self._waiting):
            self._dequeue(call)
            call.settle(AppFault(why, reached=False))

    def _trim(self) -> None:
        while len(self._idle) > 1 and self._idle[0].idle_since < self._loop.time() - SPARE_SECONDS:
            self._idle.pop(0).stop()
        self._trimmer = self._loop.call_later(SPARE_SECONDS, self._trim)


class _Runner(asyncio.SubprocessProtocol):
    def __init__(self, pool: Pool) -> None:
        self.ready = False
        self.idle_since = 0.0
        self._pool = pool
        self._process: Any = None
        self._received = bytearray()
        self._call: _Call | None = None
        self._stopped = False
        self._complaint = ""
        self._starting = asyncio.create_task(self._start())

    async def _start(self) -> None:
        try:
            # Its stderr could quote a caller's data, and so it goes to no log.
            await asyncio.get_running_loop().subprocess_exec(
                lambda: self, *child_command("runner"), stderr=DEVNULL
            )
        except OSError as error:
            self._end(AppFault(f"cannot start a process: {error.strerror}", reached=False))

    def run(self, call: _Call) -> None:
        self._call = call
        self._write(call.message)

    def stop(self) -> None:
        self._stopped = True
        if self._process:
            self._process.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._process = transport
        if self._stopped:
            self.stop()
        else:
            self._write(msgspec.json.encode(self._pool.guest) + b"\n")

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._received += data
        if len(self._received) < ANSWER.size:
            return
        status, length = ANSWER.unpack_from(self._received)
        if len(self._received) < ANSWER.size + length:
            return
        body, self._received = bytes(self._received[ANSWER.size :]), bytearray()
        if self._call:
            self._call.settle((status, body))
        elif status != 200:
            self._complaint = body.decode()
            return
        self._call, self.ready = None, True
        if not self._stopped:
            self._pool.offer(self)

    def connection_lost(self, exc: Exception | None) -> None:
        """The process has ended, and all that it wrote has been read."""
        code = self._process.get_returncode()
        self._process.close()
        if code == -signal.SIGALRM:
            seconds = self._pool.guest.seconds
            self._end(AppFault(f"it ran for more than {seconds:g} s", timed_out=True))
        else:
            self._end(AppFault(self._complaint or f"its process ended with status {code}"))

    def _write(self, message: bytes) -> None:
        pipe = self._process.get_pipe_transport(0)
        if not pipe.is_closing():  # otherwise `connection_lost` is on its way, and ends the call
            pipe.write(message)

    def _end(self, fault: AppFault) -> None:
        if not self._stopped:
            log("wasm_runner_ended", app=self._pool.app, reason=str(fault))
        if self._call:
            self._call.settle(fault)
        self._pool.lose(self, str(fault))
