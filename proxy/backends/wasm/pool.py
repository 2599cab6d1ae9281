"""One app's runner processes in one worker, and the calls that wait for them."""

import asyncio
from collections.abc import Sequence

from tollhouse.proxy.backends.wasm.process import Call, Outcome, Process
from tollhouse.proxy.core.errors import AppFault
from tollhouse.proxy.core.shares.queue import FairQueue
from tollhouse.proxy.core.shares.usage import Owner
from tollhouse.sandbox.messages import Guest, failure
from tollhouse.wire.sizes import KIB

MAX_WAITING_CALLS = 256
SPARE_SECONDS = 60  # how long a runner other than the last is kept without work
BATCH_CALLS = 16
BATCH_BYTES = 32 * KIB

_BUSY = 503, failure("app_busy", "the app is running as many calls as it may: retry shortly")


class Pool:
    """Starts runners as calls need them. A call is begun at most once."""

    def __init__(self, app: str, guest: Guest, size: int) -> None:
        self.app = app
        self.guest = guest
        self.processes: set[Process] = set()
        self._size = size
        self._loop = asyncio.get_running_loop()
        self._idle: list[Process] = []
        self._waiting = FairQueue[Call]("wasm_calls")
        self._closed = False
        self._trimmer = self._loop.call_later(SPARE_SECONDS, self._trim)

    async def call(self, function: int, body: bytes, owner: Owner = ("", "")) -> Outcome:
        """Raises AppFault. If cancelled, a call that has begun runs on and is thrown away."""
        call = Call(function, body, self._loop.create_future(), owner)
        if lost := self._waiting.add(owner, call, MAX_WAITING_CALLS):
            lost.settle(_BUSY)
        self._dispatch()
        try:
            return await call.outcome
        finally:
            self._waiting.remove(owner, call)

    def close(self) -> None:
        self._closed = True
        self._trimmer.cancel()
        self._dispatch()
        for process in list(self.processes):
            process.stop()

    def offer(self, process: Process) -> None:
        process.idle_since = self._loop.time()
        self._idle.append(process)
        self._dispatch()

    def take_back(self, calls: Sequence[Call]) -> None:
        for call in reversed(calls):
            if not call.outcome.done():
                self._waiting.put_back(call.owner, call)
        self._dispatch()

    def lose(self, process: Process, why: str) -> None:
        self.processes.discard(process)
        if process in self._idle:
            self._idle.remove(process)
        if process.ready:
            self._dispatch()
        elif not self.processes:  # another start would fail in the same way, and so on for ever
            self._fail_waiting(why)

    def _dispatch(self) -> None:
        if self._closed:
            self._fail_waiting("the app was stopped")
        while self._waiting and self._idle:
            self._idle.pop().run(self._next_batch())
        while self._waiting and len(self.processes) < self._size:
            if len(self._waiting) <= sum(not process.ready for process in self.processes):
                return
            self.processes.add(Process(self))

    def _next_batch(self) -> list[Call]:
        """At least one call, and at most one runner's share of those that wait."""
        most = min(BATCH_CALLS, len(self._waiting) // self._size)
        batch: list[Call] = []
        size = 0
        while self._waiting:
            size += len(self._waiting.peek().body)
            if batch and (len(batch) >= most or size > BATCH_BYTES):
                break
            batch.append(self._waiting.pop())
        return batch

    def _fail_waiting(self, why: str) -> None:
        while self._waiting:
            self._waiting.pop().settle(AppFault(why, reached=False))

    def _trim(self) -> None:
        while len(self._idle) > 1 and self._idle[0].idle_since < self._loop.time() - SPARE_SECONDS:
            self._idle.pop(0).stop()
        self._trimmer = self._loop.call_later(SPARE_SECONDS, self._trim)
