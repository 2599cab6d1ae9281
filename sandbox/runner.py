"""A child process: runs one app's calls, one at a time, each in a fresh instance.

A process contains what a thread could not. The kernel ends it at the deadline even while the guest
sleeps in a WASI call, its memory is capped however many memories the guest has, and converting a
large value holds no lock that the front door needs.
"""

import ctypes
import hashlib
import os
import resource
import signal
import sys
import time
from pathlib import Path
from typing import Any

import msgspec
from wasmtime import Store, WasiConfig, WasmtimeError
from wasmtime.component import Component, ExportIndex

from tollhouse.manifest.wit.types import WitType
from tollhouse.sandbox.engine import become_child, causes, new_engine
from tollhouse.sandbox.imports import linker_for
from tollhouse.sandbox.messages import (
    ANSWER,
    CALL,
    MAX_ANSWER_BYTES,
    NOT_BEGUN,
    TRIAL,
    Guest,
    failure,
)
from tollhouse.sandbox.values import Arguments, BadArgument, Value, ffi, to_json

# Beside the guest's memory: the interpreter, and the largest arguments and result in every form.
HOST_BYTES = 512 * 1024 * 1024
MAX_TABLE_ELEMENTS = 1_000_000
MAX_OPEN_FILES = 64  # WASI lets a guest create sockets, though not bind or connect them

_UNRUNG_BYTES = 3072  # a pipe holds a whole batch of these
_WIDER = {"s8": "s32", "s16": "s32", "u8": "u32", "u16": "u32", "char": "string"}
_SCALARS = ("bool", "s32", "u32", "s64", "u64", "f32", "f64", "string")
_ARGUMENTS = msgspec.json.Decoder(dict[str, Any])


class Runner:
    def __init__(self, guest: Guest) -> None:
        self._guest = guest
        self._exports = guest.compiled.exports
        native = Path(guest.path).read_bytes()
        # wasmtime runs these bytes unchecked, so they must be what the compiler wrote.
        if hashlib.sha256(native).hexdigest() != guest.compiled.sha256:
            raise OSError(f"{guest.path} has been altered")
        self.code_bytes = len(native)
        self._engine = new_engine()
        self._component = Component.deserialize(self._engine, native)
        self._linker = linker_for(self._engine, self._component)
        self._indexes = [self._index(function["name"]) for function in self._exports.functions]

    def answer(self, number: int, body: bytes) -> tuple[int, bytes]:
        try:
            if number == TRIAL:
                with self._new_store() as store:
                    self._linker.instantiate(store, self._component)
                return 200, b""
            return self._call(number, body)
        except BadArgument as error:
            return 400, failure("bad_argument", str(error))
        except WasmtimeError as error:
            reasons = causes(error)
            if "all fuel consumed" in reasons[-1]:
                return 500, failure(
                    "out_of_fuel", f"the call used all {self._guest.fuel} of its fuel"
                )
            detail = ": ".join(reasons) if number == TRIAL else reasons[-1]
            return 500, failure("trapped", f"the component failed: {detail}")

    def _call(self, number: int, body: bytes) -> tuple[int, bytes]:
        function = self._exports.functions[number]
        try:
            given = _ARGUMENTS.decode(body.decode("utf-8-sig").strip() or "{}")
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            message = f"the body must be a JSON object of arguments: {error}"
            return 400, failure("bad_json", message)
        types = [result["type"] for result in function["results"]]
        values = self._run(number, Arguments(function["params"], given), len(types))
        returns = [
            {"type": _wire_type(wit, value), "value": value}
            for wit, value in zip(types, values, strict=True)
        ]
        failed = bool(types) and types[0]["kind"] == "result" and "err" in values[0]
        answer = msgspec.json.encode({"status": "ok", "returns": returns})
        if len(answer) > MAX_ANSWER_BYTES:
            return 500, failure("result_too_large", f"the result exceeds {MAX_ANSWER_BYTES} bytes")
        # Only a 2xx is ever charged, so that is how the gate learns that an `err` is free.
        return 422 if failed else 200, answer + b"\n"

    def _run(self, number: int, arguments: Arguments, result_count: int) -> list[Any]:
        results = (Value * result_count)()
        with self._new_store() as store:
            instance = self._linker.instantiate(store, self._component)
            function: Any = instance.get_func(store, self._indexes[number])
            error = ffi.wasmtime_component_func_call(
                ctypes.byref(function._func),
                store._context(),
                arguments.values,
                len(arguments.values),
                results,
                result_count,
            )
        if error:
            raise WasmtimeError._from_ptr(error)
        try:
            return [to_json(result) for result in results]
        finally:
            for result in results:
                ffi.wasmtime_component_val_delete(ctypes.byref(result))

    def _new_store(self) -> Store:
        store = Store(self._engine)
        store.set_fuel(self._guest.fuel)
        store.set_limits(self._guest.memory_bytes, MAX_TABLE_ELEMENTS)
        if self._exports.needs_wasi:
            store.set_wasi(WasiConfig())  # clocks and randomness; no files, network or environment
        return store

    def _index(self, name: str) -> ExportIndex:
        interface, _, function = name.rpartition("/")
        parent = self._component.get_export_index(interface) if interface else None
        index = self._component.get_export_index(function, parent)
        if index is None:
            raise WasmtimeError(f"the component does not export {name}")
        return index


def _wire_type(wit: WitType, value: Any) -> str:
    declared: str = wit["kind"]
    kind = _WIDER.get(declared, declared)
    if kind == "list":
        return "list" if value and wit["element"]["kind"] != "u8" else "bytes"
    return kind if kind in _SCALARS else "record"


def _lower_limit(which: int, limit: int) -> None:
    _, hard = resource.getrlimit(which)
    if hard != resource.RLIM_INFINITY:
        limit = min(limit, hard)
    resource.setrlimit(which, (limit, limit))


def _send(status: int, body: bytes, ends_batch: bool = False) -> None:
    """During a batch the worker reads only when rung, so it is rung before the pipe can fill."""
    output = sys.stdout.buffer
    output.write(ANSWER.pack(status, len(body)) + body[:_UNRUNG_BYTES])
    output.flush()
    rest = body[_UNRUNG_BYTES:]
    if rest or ends_batch:
        os.write(sys.stderr.fileno(), b"\a")
        output.write(rest)
        output.flush()


def main() -> None:
    become_child()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    source = sys.stdin.buffer
    guest = msgspec.json.decode(source.readline(), type=Guest)
    try:
        runner = Runner(guest)
    except (OSError, WasmtimeError) as error:
        _send(500, str(error).encode())
        return
    _lower_limit(resource.RLIMIT_DATA, guest.memory_bytes + runner.code_bytes + HOST_BYTES)
    _lower_limit(resource.RLIMIT_NOFILE, MAX_OPEN_FILES)
    _send(200, b"")
    while head := source.read(CALL.size):
        number, begin_by, ends_batch, length = CALL.unpack(head)
        body = source.read(length)
        if time.monotonic() > begin_by:
            _send(NOT_BEGUN, b"", ends_batch)
            continue
        signal.setitimer(signal.ITIMER_REAL, guest.seconds)
        answer = runner.answer(number, body)
        signal.setitimer(signal.ITIMER_REAL, 0)
        _send(*answer, ends_batch)


if __name__ == "__main__":
    main()
