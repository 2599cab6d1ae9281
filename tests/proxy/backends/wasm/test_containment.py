"""Guests that misbehave, in real runner processes."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import time
from pathlib import Path

import pytest
import uvloop

from tests.support.components import ECHO, NOTHING, SPIN, component, from_text
from tollhouse.proxy.backends.wasm import pool as pools
from tollhouse.proxy.backends.wasm import process as processes
from tollhouse.proxy.config.loads import Load, LoadError, Resources
from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.errors import AppFault
from tollhouse.proxy.launcher.runtimes.base import Launch
from tollhouse.proxy.launcher.runtimes.wasm import WasmRuntime
from tollhouse.sandbox.messages import NICENESS

GUEST = component(
    {
        "echo": ECHO,
        "spin": SPIN,
        "count": ("count", "(result u32)"),
        "flood": ("flood", "(result u32)"),
        "recurse": ("recurse", ""),
        "text": ("bulk", '(param "size" u32) (result string)'),
        "bytes": ("bulk", '(param "size" u32) (result (list u8))'),
    }
)
ENDLESS = 2**53 - 1

SLEEPER = from_text("""(component
  (import "wasi:io/poll@0.2.0" (instance $poll
    (export "pollable" (type $p (sub resource)))
    (export "[method]pollable.block" (func (param "self" (borrow $p))))))
  (alias export $poll "pollable" (type $pollable))
  (import "wasi:clocks/monotonic-clock@0.2.0" (instance $clock
    (export "pollable" (type $p (eq $pollable)))
    (export "subscribe-duration" (func (param "when" u64) (result (own $p))))))
  (core func $after (canon lower (func $clock "subscribe-duration")))
  (core func $block (canon lower (func $poll "[method]pollable.block")))
  (core module $m
    (import "" "after" (func $after (param i64) (result i32)))
    (import "" "block" (func $block (param i32)))
    (func (export "sleep") (param i64) (call $block (call $after (local.get 0)))))
  (core instance $i (instantiate $m
    (with "" (instance (export "after" (func $after)) (export "block" (func $block))))))
  (func (export "sleep") (param "ns" u64) (canon lift (core func $i "sleep"))))""")

# Counts the environment variables and the directories that it is given.
LOOKER = from_text("""(component
  (import "wasi:cli/environment@0.2.0" (instance $env
    (export "get-environment" (func (result (list (tuple string string)))))))
  (import "wasi:filesystem/types@0.2.0" (instance $fs (export "descriptor" (type (sub resource)))))
  (alias export $fs "descriptor" (type $descriptor))
  (import "wasi:filesystem/preopens@0.2.0" (instance $open
    (export "descriptor" (type $d (eq $descriptor)))
    (export "get-directories" (func (result (list (tuple (own $d) string)))))))
  (core module $heap (memory (export "m") 9)
    (func (export "r") (param i32 i32 i32 i32) (result i32) (i32.const 64)))
  (core instance $h (instantiate $heap))
  (alias core export $h "m" (core memory $memory))
  (alias core export $h "r" (core func $realloc))
  (core func $e (canon lower (func $env "get-environment") (memory $memory) (realloc $realloc)))
  (core func $o (canon lower (func $open "get-directories") (memory $memory) (realloc $realloc)))
  (core module $m
    (import "" "m" (memory 1))
    (import "" "e" (func $e (param i32)))
    (import "" "o" (func $o (param i32)))
    (func (export "look") (result i32)
      (call $e (i32.const 0)) (call $o (i32.const 8))
      (i32.add (i32.load (i32.const 4)) (i32.load (i32.const 12)))))
  (core instance $i (instantiate $m (with "" (instance
    (export "m" (memory $memory)) (export "e" (func $e)) (export "o" (func $o))))))
  (func (export "look") (result u32) (canon lift (core func $i "look"))))""")

# As jco builds them: wasi:http at another version than the WASI whose types it shares.
FETCHER = from_text("""(component
  (import "wasi:io/poll@0.2.3" (instance $poll (export "pollable" (type (sub resource)))))
  (alias export $poll "pollable" (type $pollable))
  (import "wasi:http/types@0.2.10" (instance $http
    (export "pollable" (type $p (eq $pollable)))
    (export "fields" (type $f (sub resource)))
    (export "future-trailers" (type $t (sub resource)))
    (export "[method]future-trailers.subscribe" (func (param "self" (borrow $t)) (result (own $p))))
    (export "[constructor]fields" (func (result (own $f))))))
  (alias export $http "fields" (type $fields))
  (import "wasi:http/outgoing-handler@0.2.10" (instance (export "fields" (type (eq $fields)))))
  (import "wasi:random/random@0.2.3" (instance $random
    (export "get-random-u64" (func (result u64)))))
  (import "vault" (func))
  (core func $new (canon lower (func $http "[constructor]fields")))
  (core func $draw (canon lower (func $random "get-random-u64")))
  (core module $m
    (import "" "new" (func $new (result i32)))
    (import "" "draw" (func $draw (result i64)))
    (func (export "fetch") (drop (call $new)))
    (func (export "work") (param $rounds i32) (result i64)
      (loop (br_if 0 (local.tee $rounds (i32.sub (local.get $rounds) (i32.const 1)))))
      (call $draw)))
  (core instance $i (instantiate $m
    (with "" (instance (export "new" (func $new)) (export "draw" (func $draw))))))
  (func (export "fetch") (canon lift (core func $i "fetch")))
  (func (export "work") (param "rounds" u32) (result u64) (canon lift (core func $i "work"))))""")


class App:
    def __init__(self, target):
        self.guest = target.guest
        self.pool = pools.Pool(
            target.app, target.guest, target.concurrency or Limits().wasm_concurrency
        )
        self.names = [function["name"] for function in self.guest.compiled.exports.functions]

    async def call(self, name, **arguments):
        """The status, and the value or else the error's code."""
        status, body = await self.pool.call(self.names.index(name), json.dumps(arguments).encode())
        answer = json.loads(body)
        return status, answer.get("code") or next((r["value"] for r in answer["returns"]), None)

    def processes(self):
        return [runner.pid for runner in self.pool.processes if runner.ready]


@pytest.fixture
async def start(tmp_path):
    async with starting(tmp_path) as start:
        yield start


@contextlib.asynccontextmanager
async def starting(tmp_path):
    runtime, apps = WasmRuntime(tmp_path), []

    async def start(content, **limits):
        (tmp_path / "app.wasm").write_bytes(content)
        load = Load("app", wasm="app.wasm", **limits)
        package = await runtime.prepare(load, None)
        instance = await runtime.start(Launch(load, package, str(len(apps)), {}, None))
        apps.append(App(instance.target))
        return apps[-1]

    yield start
    for app in apps:
        app.pool.close()
        await until(lambda app=app: not app.pool.processes)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


async def test_each_call_gets_a_fresh_limited_instance(start):
    app = await start(GUEST, resources=Resources(memory_mb=64))
    assert [await app.call("count") for _ in range(2)] == [(200, 1), (200, 1)]
    [process] = app.processes()
    assert await app.call("spin") == (500, "out_of_fuel")
    assert await app.call("recurse") == (500, "trapped")
    assert await app.call("flood") == (200, 64 * 16)
    assert await app.call("text", size=2**23) == (500, "result_too_large")
    assert await app.call("bytes", size=60 * 2**20) == (500, "trapped")
    assert await app.call("echo", text="x" * 2**22) == (200, "x" * 2**22)
    assert app.processes() == [process]
    assert os.getpriority(os.PRIO_PROCESS, process) >= NICENESS


async def test_many_memories_share_one_cap(start):
    grow = "(i32.ne (memory.grow {} (i32.const 4000)) (i32.const -1)) i32.add"
    code = " ".join(grow.format(number) for number in range(1, 9))
    core = "(memory 0) " * 8 + f'(func (export "all") (result i32) (i32.const 0) {code})'
    app = await start(component({"all": ("all", "(result u32)")}, core=core))
    status, grown = await app.call("all")
    assert status == 200
    assert 1 <= grown <= 3  # of eight, each of 250 MiB


@pytest.mark.parametrize(
    ("content", "name", "arguments"),
    [(GUEST, "spin", {}), (SLEEPER, "sleep", {"ns": 10**15})],
    ids=["spinning", "asleep in the host"],
)
async def test_the_deadline_ends_a_call_and_the_next_is_served(start, content, name, arguments):
    app = await start(content, max_fuel=ENDLESS, max_seconds=1, max_concurrency=1)
    stuck = asyncio.create_task(app.call(name, **arguments))
    behind = asyncio.create_task(app.call(app.names[0], text="", ns=1))
    with pytest.raises(AppFault) as caught:
        await stuck
    assert caught.value.timed_out
    assert (await behind)[0] == 200


async def test_wasi_offers_no_environment_or_files(start):
    assert await (await start(LOOKER)).call("look") == (200, 0)


async def test_a_withheld_import_traps_only_when_called_and_an_interpreter_has_fuel(start):
    app = await start(FETCHER)
    assert await app.call("fetch") == (500, "trapped")
    # A round takes five units, and jco's JavaScript takes 34 million to count 1,000 words.
    first, second = [await app.call("work", rounds=20_000_000) for _ in range(2)]
    assert first[0] == second[0] == 200 and first != second


async def test_a_full_app_refuses_and_others_go_on(start, monkeypatch):
    monkeypatch.setattr(pools, "MAX_WAITING_CALLS", 3)
    full, other = await start(GUEST, max_fuel=ENDLESS, max_concurrency=2), await start(GUEST)
    calls = [asyncio.create_task(full.call("spin")) for _ in range(2)]
    await until(lambda: len(full.processes()) == 2)
    calls += [asyncio.create_task(full.call("spin")) for _ in range(3)]
    await asyncio.sleep(0)
    assert await full.call("count") == (503, "app_busy")
    assert await other.call("count") == (200, 1)
    processes = full.processes()
    full.pool.close()
    faults = await asyncio.gather(*calls, return_exceptions=True)
    assert [fault.reached for fault in faults] == [True] * 2 + [False] * 3
    await until(lambda: not any(Path(f"/proc/{process}").exists() for process in processes))


async def test_an_abandoned_answer_never_reaches_the_next_caller(start):
    app = await start(GUEST, max_concurrency=1)
    await app.call("count")
    calls = [asyncio.create_task(app.call("echo", text=text)) for text in "abc"]
    await asyncio.sleep(0)
    calls[0].cancel()
    calls[1].cancel()
    assert await calls[2] == (200, "c")


@pytest.mark.parametrize("collect_seconds", [0, 3600], ids=["by the timer", "only when rung"])
async def test_a_backlog_gives_each_caller_their_own_answer(start, monkeypatch, collect_seconds):
    monkeypatch.setattr(processes, "COLLECT_SECONDS", collect_seconds)
    app = await start(GUEST, max_concurrency=2)
    texts = [str(number) * (50_000 if number % 50 == 7 else 1) for number in range(200)]
    answers = await asyncio.gather(*(app.call("echo", text=text) for text in texts))
    assert answers == [(200, text) for text in texts]


async def test_long_answers_to_short_calls_never_wait_for_the_timer(start, monkeypatch):
    monkeypatch.setattr(processes, "COLLECT_SECONDS", 3600)
    app = await start(GUEST, max_concurrency=1)
    sizes = [3000] * 40 + [4100] * 40 + [70_000, 1, 70_000, 70_000, 1] * 8
    answers = await asyncio.gather(*(app.call("text", size=size) for size in sizes))
    assert [len(text) for _, text in answers] == sizes


async def test_calls_sent_along_with_a_stuck_one_are_served_by_another_runner(start):
    app = await start(GUEST, max_fuel=ENDLESS, max_seconds=3600, max_concurrency=2)
    before = [asyncio.create_task(app.call("count")) for _ in range(3)]
    stuck = asyncio.create_task(app.call("spin"))
    after = [app.call("count") for _ in range(40)]
    assert await asyncio.gather(*before, *after) == [(200, 1)] * 43
    await until(lambda: 19 in (os.getpriority(os.PRIO_PROCESS, pid) for pid in app.processes()))
    assert not stuck.done()
    stuck.cancel()


def test_a_worker_that_is_late_to_its_answers_runs_no_call_twice(tmp_path, monkeypatch):
    heard, receive = bytearray(), processes.Process.pipe_data_received

    def overhear(process, descriptor, data):
        heard.extend(data if descriptor == 1 else b"")
        receive(process, descriptor, data)

    def stall_twice(woken):
        woken.recv(1)
        time.sleep(processes.BATCH_SECONDS)
        asyncio.get_running_loop().call_soon(time.sleep, 1.5 * processes.COLLECT_SECONDS)

    async def call_behind_a_slow_one(waking, woken):
        loop = asyncio.get_running_loop()
        loop.add_reader(woken, stall_twice, woken)
        async with starting(tmp_path) as start:
            app = await start(SLEEPER, max_concurrency=1)
            for _ in range(10):
                calls = [loop.create_task(app.call("sleep", ns=n)) for n in (1, 15_000_000, 1, 1)]
                await calls[0]
                loop.call_later(0.009, waking.send, b"x")
                await asyncio.gather(*calls)
        loop.remove_reader(woken)

    monkeypatch.setattr(processes.Process, "pipe_data_received", overhear)
    waking, woken = socket.socketpair()
    with waking, woken:
        uvloop.run(call_behind_a_slow_one(waking, woken))
    assert heard.count(b'"status":"ok"') == 40


async def test_a_deadline_fails_only_the_call_that_passed_it(start):
    app = await start(GUEST, max_fuel=ENDLESS, max_seconds=1, max_concurrency=1)
    names = ["count", "spin", "count", "spin", "count"]
    outcomes = await asyncio.gather(*map(app.call, names), return_exceptions=True)
    assert [isinstance(outcome, AppFault) for outcome in outcomes] == [n == "spin" for n in names]


async def test_a_killed_runner_fails_one_call_only(start):
    app = await start(GUEST, max_fuel=ENDLESS)
    await app.call("count")
    call = asyncio.create_task(app.call("spin"))
    await asyncio.sleep(0)
    os.kill(app.processes()[0], signal.SIGKILL)
    with pytest.raises(AppFault, match="status -9"):
        await call
    assert await app.call("count") == (200, 1)


async def test_spare_runners_are_let_go(start, monkeypatch):
    monkeypatch.setattr(pools, "SPARE_SECONDS", 0.05)
    app = await start(GUEST, max_concurrency=2)
    assert await asyncio.gather(app.call("count"), app.call("count")) == [(200, 1)] * 2
    await until(lambda: len(app.pool.processes) == 1)
    assert await app.call("count") == (200, 1)


async def test_native_code_altered_on_disk_is_never_run(start):
    app = await start(GUEST)
    with open(app.guest.path, "ab") as file:
        file.write(b"\0")
    with pytest.raises(AppFault, match="has been altered") as caught:
        await app.call("count")
    assert not caught.value.reached


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (from_text('(component (import "vault" (core module)))'), "module"),
        (component({"f": NOTHING}, core="(memory 5000)"), "exceeds memory limits"),
        (component({"f": NOTHING}, core="(start $recurse)"), "call stack exhausted"),
        (from_text("(component)") + b"\x07\x01\xff", "the component is not valid"),
    ],
    ids=["imports a module", "too large", "traps at once", "invalid"],
)
async def test_a_component_that_could_serve_no_call_fails_its_load(start, tmp_path, content, cause):
    with pytest.raises(LoadError, match=cause):
        await start(content)
    assert not list(tmp_path.glob("compiled/*"))
