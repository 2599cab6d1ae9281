"""What the compiler and the runners share."""

import ctypes
import os
import re
import resource
import signal
from contextlib import suppress
from pathlib import Path

from wasmtime import Config, Engine, WasmtimeError

from tollhouse.sandbox.messages import NICENESS

_SET_PARENT_DEATH_SIGNAL = 1  # from linux/prctl.h


def new_engine(*, optimise: bool = True) -> Engine:
    config = Config()
    config.consume_fuel = True
    config.cranelift_opt_level = "speed" if optimise else "none"
    if not optimise:
        config.cranelift_flag_set("regalloc_algorithm", "single_pass")
    return Engine(config)


def become_child() -> None:
    """Puts this process last in line for the CPU, and first for the out-of-memory killer."""
    # A guest that spins would never notice that the manager has gone.
    if prctl := getattr(ctypes.CDLL(None), "prctl", None):
        prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))
    os.nice(NICENESS)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core would hold callers' data
    # A signal to the whole group must not cut short the calls that the manager is draining.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


def causes(error: WasmtimeError) -> list[str]:
    """From the outermost to the root, without the guest's backtrace."""
    first, _, rest = str(error).partition("\nCaused by:\n")
    lines = [first.partition("\n")[0], *rest.partition("\nStack backtrace:")[0].splitlines()]
    found = (re.sub(r"^\d+: ", "", line.strip()) for line in lines)
    return ["".join(filter(str.isprintable, line[:300])) for line in found if line]
