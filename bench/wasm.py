"""What the gate adds to a Wasm call, and what a runaway guest takes from the apps beside it."""

import contextlib
import json
import os
import signal
import statistics
import time
from collections.abc import Callable, Iterator

from wasmtime import Store
from wasmtime.component import Component, Linker

from bench.rig import FRONT_CORE, MIB, Door, Rig, Run, cpu_seconds, family, median, print_table
from tests.support.components import ECHO, SPIN, component, price, wasm_entry
from tests.support.manager import Manager, encode_request, eventually
from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.launcher.runtimes.wasm import DEFAULT_FUEL
from tollhouse.sandbox.engine import new_engine

ROUNDS = 3
TEXT = "x" * 244
GUEST = component(
    {
        "echo": ECHO,
        "bytes": ("echo", '(param "text" (list u8)) (result (list u8))'),
        "spin": SPIN,
    },
    {"price:__default__": price(5000), "price:spin": price(0)},
)


def bare_cpu_us(function: str, argument: str | bytes) -> float:
    """A fresh instance and one call through wasmtime's Python API, with no JSON or socket."""
    engine = new_engine()
    built, linker = Component(engine, GUEST), Linker(engine)
    index = built.get_export_index(function)
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {FRONT_CORE})
    calls, start = 0, time.process_time()
    while time.process_time() - start < 1:
        with Store(engine) as store:
            store.set_fuel(DEFAULT_FUEL)
            if linker.instantiate(store, built).get_func(store, index)(store, argument) != argument:
                raise SystemExit("the guest did not return its argument")
        calls += 1
    os.sched_setaffinity(0, cores)
    return (time.process_time() - start) / calls * 1e6


def bulk_row(
    manager: Manager, kind: str, function: str, value: str | bytes, calls: int
) -> list[str]:
    body = json.dumps({"text": "x" * len(value)}).encode()

    def cpu_ms(calls: int) -> str:
        before = cpu_seconds(manager.process.pid)
        if not all(manager.pay(f"/rpc/shop/{function}", body=body).charged for _ in range(calls)):
            raise SystemExit(f"a call to {function} failed")
        return f"{(cpu_seconds(manager.process.pid) - before) / calls * 1e3:.1f}"

    return [kind, f"{bare_cpu_us(function, value) / 1e3:.1f}", cpu_ms(1), cpu_ms(calls)]


@contextlib.contextmanager
def spinning(manager: Manager) -> Iterator[list[int]]:
    """Keeps each of an app's runners in an endless loop, on the front door's own core."""
    with contextlib.ExitStack() as stack:
        for _ in range(Limits().wasm_concurrency):
            sock = stack.enter_context(manager.connect("runaway.test"))
            sock.sendall(encode_request("POST", "/rpc/runaway/spin", host="runaway.test"))
        eventually(lambda: len(family(manager.process.pid)) > Limits().wasm_concurrency)
        time.sleep(3)
        yield family(manager.process.pid)[1:]


def rate_beside(runners: list[int], measure: Callable[[], Run]) -> float:
    """Takes turns with the runners stopped and running, so that other load touches both alike."""
    rates: dict[int, list[float]] = {signal.SIGSTOP: [], signal.SIGCONT: []}
    for order in [*rates] * ROUNDS:
        for runner in runners:
            os.kill(runner, order)
        rates[order].append(measure().rate)
    return statistics.median(rates[signal.SIGCONT]) / statistics.median(rates[signal.SIGSTOP])


def main() -> None:
    with Rig() as rig:
        proxy, wasm = rig.manager(start=False), rig.manager(start=False)
        limits = {"max_fuel": 2**53 - 1, "max_seconds": 3600}
        runaway = wasm_entry(rig.folder, GUEST, "runaway", hostname="runaway.test", **limits)
        proxy.config["apps"].append(runaway)
        wasm.config["apps"] = [wasm_entry(rig.folder, GUEST)]
        proxy.start()
        wasm.start()

        def proxied() -> Run:
            return rig.wrk(Door.of(proxy), "/free", {})

        def priced() -> Run:
            body = json.dumps({"text": TEXT}).encode()
            return rig.wrk(Door.of(wasm), "/rpc/shop/echo", wasm.approval(), body=body, paid=True)

        priced()  # starts the runners
        rounds = [(bare_cpu_us("echo", TEXT), proxied(), priced()) for _ in range(ROUNDS)]
        bare = statistics.median(each[0] for each in rounds)
        free, paid = (median([each[column] for each in rounds]) for column in (1, 2))
        ratio = paid.cpu_us / (bare + free.cpu_us)
        print_table(
            ["Call", "CPU, µs", "Calls/s"],
            [
                ["Bare wasmtime call, fresh instance", f"{bare:.0f}", ""],
                ["Free proxied call", f"{free.cpu_us:.0f}", f"{free.rate:,.0f}"],
                ["Priced Wasm call, with its runners", f"{paid.cpu_us:.0f}", f"{paid.rate:,.0f}"],
                ["The last against the first two together", f"{ratio:.2f}", ""],
            ],
        )

        print_table(
            ["1 MiB in and out, as", "Bare call, CPU ms", "A first priced call", "Later ones"],
            [
                bulk_row(wasm, "string", "echo", "x" * MIB, calls=50),
                bulk_row(wasm, "list<u8>", "bytes", b"x" * MIB, calls=10),
            ],
        )

        with spinning(proxy) as runners:
            print_table(
                [f"Beside {len(runners)} spinning guests on its core", "Calls/s, against alone"],
                [
                    [name, f"{rate_beside(runners, measure):.2f}"]
                    for name, measure in [("Proxied", proxied), ("Wasm", priced)]
                ],
            )
        if ratio > 2:
            raise SystemExit("a priced Wasm call costs more than twice its parts")


if __name__ == "__main__":
    main()
