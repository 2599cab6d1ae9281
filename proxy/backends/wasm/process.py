"""The worker's end of one runner process.

Switching between processes for each call costs more than a small call does. So under a backlog a
runner is sent several at once, and we collect its answers when it rings on stderr, instead of
waking for each. Calls that are behind a slow one are handed back to the pool, never begun.
"""

import asyncio
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec

from tollhouse.proxy.core.errors import AppFault
from tollhouse.proxy.core.logs import log
from tollhouse.proxy.core.shares import usage
from tollhouse.sandbox.messages import (
    ANSWER,
    CALL,
    NOT_BEGUN,
    Guest,
    child_command,
    runner_environment,
)

Outcome = tuple[int, bytes]  # an HTTP status and body

COLLECT_SECONDS = 0.005  # without a ring, so that a slow call holds up no earlier answer
BATCH_SECONDS = 0.025  # after this, a runner begins no further call of its batch
# A runner whose call takes this long yields the CPU from then on to other apps' runners too.
GREEDY_SECONDS = 0.5
GREEDY_NICENESS = 19
_STDERR = 2


@dataclass(eq=False, slots=True)
class Call:
    function: int
    body: bytes
    outcome: asyncio.Future[Outcome]
    owner: usage.Owner

    def settle(self, outcome: Outcome | AppFault) -> None:
        if self.outcome.done():  # its caller has left
            return
        if isinstance(outcome, AppFault):
            self.outcome.set_exception(outcome)
        else:
            self.outcome.set_result(outcome)


class Owner(Protocol):
    app: str
    guest: Guest

    def offer(self, process: "Process") -> None:
        """The process is free."""

    def take_back(self, calls: Sequence[Call]) -> None:
        """The process has not begun these calls, and never will."""

    def lose(self, process: "Process", why: str) -> None: ...


class Process(asyncio.SubprocessProtocol):
    def __init__(self, owner: Owner) -> None:
        self.ready = False
        self.idle_since = 0.0
        self._owner = owner
        self._loop = asyncio.get_running_loop()
        self._transport: Any = None
        self._received = bytearray()
        self._calls: deque[Call | None] = deque()  # unanswered, in order; None if handed back
        self._timer: asyncio.TimerHandle | None = None
        self._stopped = False
        self._complaint = ""
        self._starting = asyncio.create_task(self._start())

    @property
    def pid(self) -> int:
        return int(self._transport.get_pid())

    async def _start(self) -> None:
        try:
            await self._loop.subprocess_exec(
                lambda: self, *child_command("runner"), env=runner_environment()
            )
        except OSError as error:
            self._end(AppFault(f"cannot start a process: {error.strerror}", reached=False))

    def run(self, calls: Sequence[Call]) -> None:
        parts = []
        begin_by = float("inf")  # the first always runs, however late the runner gets the CPU
        later = time.monotonic() + BATCH_SECONDS
        for call in calls:
            ends_batch = call is calls[-1] and len(calls) > 1
            parts += [CALL.pack(call.function, begin_by, ends_batch, len(call.body)), call.body]
            begin_by = later
        self._calls.extend(calls)
        self._write(b"".join(parts))
        self._await_answers()

    def stop(self) -> None:
        self._stopped = True
        if self._transport:
            self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport
        if self._stopped:
            self.stop()
        else:
            self._write(msgspec.json.encode(self._owner.guest) + b"\n")

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == _STDERR:  # it could quote a caller's data, and so it goes to no log
            if self._calls:
                self._collect()
            return
        received = self._received
        received += data
        not_begun = []
        while len(received) >= ANSWER.size:
            status, length = ANSWER.unpack_from(received)
            if len(received) < (end := ANSWER.size + length):
                break
            body = bytes(received[ANSWER.size : end])
            del received[:end]
            if not self.ready:
                self.ready, self._complaint = status == 200, body.decode()
            elif (call := self._calls.popleft()) and status == NOT_BEGUN:
                not_begun.append(call)
            elif call:
                call.settle((status, body))
        if not_begun:
            self._owner.take_back(not_begun)
        if self._calls:
            self._await_answers()
        elif self.ready and not self._stopped:
            self._cancel_timer()
            self._owner.offer(self)

    def connection_lost(self, exc: Exception | None) -> None:
        """The process has ended, and all that it wrote has been read."""
        code = self._transport.get_returncode()
        self._transport.close()
        if code == -signal.SIGALRM:
            seconds = self._owner.guest.seconds
            self._end(AppFault(f"it ran for more than {seconds:g} s", timed_out=True))
        else:
            self._end(AppFault(self._complaint or f"its process ended with status {code}"))

    # One timer walks through these steps for as long as the runner is silent.

    def _await_answers(self) -> None:
        if len(self._calls) == 1:
            self._after(GREEDY_SECONDS, self._demote)
            return
        if not self._received:  # the rest of a long answer is read at once
            self._listen(False)
        self._after(COLLECT_SECONDS, self._collect)

    def _collect(self) -> None:
        self._listen(True)
        self._after(BATCH_SECONDS, self._look_once_more)

    def _look_once_more(self) -> None:
        """If the pipe is empty even now, past the batch's time, only one call can have begun."""
        # uvloop queues what it has read, behind timers that are due. So the last step queues too.
        self._after(COLLECT_SECONDS, lambda: self._after(0, self._give_up_waiting))

    def _give_up_waiting(self) -> None:
        self._after(GREEDY_SECONDS, self._demote)
        self._hand_back()

    def _demote(self) -> None:
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, self.pid, GREEDY_NICENESS)

    def _after(self, seconds: float, step: Callable[[], None]) -> None:
        self._cancel_timer()
        self._timer = self._loop.call_later(seconds, step)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _hand_back(self) -> None:
        running, *behind = self._calls
        self._calls = deque([running, *(None for _ in behind)])
        self._owner.take_back([call for call in behind if call])

    def _listen(self, wanted: bool) -> None:
        pipe = self._transport.get_pipe_transport(1)
        if not pipe.is_closing():
            (pipe.resume_reading if wanted else pipe.pause_reading)()

    def _write(self, message: bytes) -> None:
        pipe = self._transport.get_pipe_transport(0)
        if not pipe.is_closing():  # otherwise `connection_lost` is on its way, and ends the call
            pipe.write(message)

    def _end(self, fault: AppFault) -> None:
        self._cancel_timer()
        if not self._stopped:
            log("wasm_runner_ended", app=self._owner.app, reason=str(fault))
        self._owner.lose(self, str(fault))
        if self._calls:
            if running := self._calls[0]:
                running.settle(fault)
            self._hand_back()
