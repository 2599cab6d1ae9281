"""How long some processes have really had to run, on a machine that keeps them waiting."""

import bisect
import contextlib
import os
import time
from pathlib import Path

from tests.support.shared import unavailable

_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")


def _stolen():
    """The seconds for which a hypervisor has withheld this machine's CPUs."""
    return int(Path("/proc/stat").read_text().split(maxsplit=9)[8]) / _TICKS_A_SECOND


def _threads_of(pids):
    return [thread for pid in pids for thread in Path(f"/proc/{pid}/task").iterdir()]


def favour(pids):
    """Has the scheduler prefer them, if we may. The less they stall, the less is discounted."""
    for thread in _threads_of(pids):
        with contextlib.suppress(PermissionError, ProcessLookupError):
            os.setpriority(os.PRIO_PROCESS, int(thread.name), -15)


class Stalls:
    """Adds up the time that any of their threads was ready, but had no CPU.

    Sleeping and working are their own doing, and are never discounted. Waits that overlap count
    twice, so a busy machine can only make `unhindered_since` too small.
    """

    def __init__(self, pids):
        if not Path("/proc/self/schedstat").exists():
            unavailable("this kernel does not report how long a thread waits for a CPU")
        self._pids = pids
        self._threads = {}  # for each: the nanoseconds that it has run, and has waited
        self._last_moved = {}  # for each: a time since which alone it can have been waiting
        self._began = self._unfinished = 0
        self._samples = []  # each is a time, and stalls that are known to have ended by then
        self.sample()

    def sample(self):
        before, self._began, self._unfinished = self._began, time.monotonic(), 0
        for thread in _threads_of(self._pids):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                self._sample_thread(thread, before)
        waited = sum(waited for _, waited in self._threads.values()) / 1e9
        stalled = waited + _stolen()
        self._samples.append((time.monotonic(), stalled))

    def _sample_thread(self, thread, before):
        ready = (thread / "stat").read_text().rpartition(")")[2].split()[0] == "R"
        times = tuple(map(int, (thread / "schedstat").read_text().split()[:2]))
        if not ready:
            self._last_moved[thread] = self._began
        elif times != self._threads.get(thread):
            self._last_moved[thread] = before or self._began
        self._threads[thread] = times
        # The kernel counts a wait only once it is over.
        self._unfinished += self._began - self._last_moved[thread]

    def unhindered_since(self, then):
        """The seconds from `then` to the last sample, less every stall that may lie between."""
        _, earlier = self._samples[max(0, bisect.bisect(self._samples, (then,)) - 1)]
        _, latest = self._samples[-1]
        return self._began - then - (latest - earlier) - self._unfinished
