"""What the manager and its Wasm child processes say to each other, over stdin and stdout."""

import os
import struct
import sys

import msgspec
from msgspec import Struct

from tollhouse.manifest.wit.types import Function

# A call is (function number, the latest time to begin it, whether it ends a batch, length), then
# its body.
CALL = struct.Struct("<Id?I")
# An answer is (HTTP status, length), then the response's body.
ANSWER = struct.Struct("<HI")
NOT_BEGUN = 0  # in place of a status: the time to begin the call had passed
TRIAL = 2**32 - 1  # in place of a function's number: only instantiate the component

MISSING_EXTRA = "Wasm apps need an extra: in the Tollhouse checkout, run pip install '.[wasm]'"

MAX_ANSWER_BYTES = 32 * 1024 * 1024
# Guests yield the CPU to the front door, and to every container.
NICENESS = 10


class Exports(Struct, frozen=True):
    functions: list[Function]
    uncallable: list[str]  # their types have no JSON form
    needs_wasi: bool


class Compiled(Struct, frozen=True):
    """The compiler's answer."""

    exports: Exports
    sha256: str  # of the native code


class Guest(Struct, frozen=True):
    """A runner's first line of input."""

    path: str
    compiled: Compiled
    fuel: int
    memory_bytes: int
    seconds: float


def child_command(module: str) -> list[str]:
    """-P keeps the working directory out of the child's imports."""
    return [sys.executable, "-P", "-m", f"tollhouse.sandbox.{module}"]


def runner_environment() -> dict[str, str]:
    """Has glibc ask for huge pages, unless the operator says otherwise.

    wasmtime makes four arrays of a list, each of 32 bytes or more for an element. Faulting those in
    by small pages takes as long as filling them.
    """
    return {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", **os.environ}


def failure(code: str, message: str) -> bytes:
    """In both forms: the one that RPC clients read, and the one of all our other refusals."""
    document = {"status": "error", "message": message, "error": message, "code": code}
    return msgspec.json.encode(document) + b"\n"
