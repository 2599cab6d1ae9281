"""What a paid call costs through the client, beside aiohttp, which verifies nothing.

Calls are made one at a time. The manager has one core, and the clients and the app the other.
"""

import os
import statistics
import time
from collections.abc import Awaitable, Callable

import aiohttp
import uvloop

from bench.attestation import JSON, trusting
from bench.rig import LOAD_CORE, MIB, REQUEST_BODY, Rig, print_table
from tests.support.manager import Manager
from tollhouse import AsyncClient, Client

ROUNDS = 5
CASES = {  # a method, a path, a body, and the calls in a round
    "1 KiB": ("POST", "/browse", REQUEST_BODY, 400),
    "1 MiB up": ("POST", "/upload", bytes(MIB), 30),
    "1 MiB down": ("GET", "/download", b"", 30),
}


async def cost(call: Callable[[], Awaitable[int]], calls: int) -> tuple[float, float]:
    """The client's CPU and the elapsed time for each call, in microseconds."""
    used, started = time.process_time(), time.perf_counter()
    for _ in range(calls):
        if await call() != 200:
            raise SystemExit("a paid call failed")
    return (time.process_time() - used) / calls * 1e6, (time.perf_counter() - started) / calls * 1e6


async def compare(manager: Manager, case: str) -> list[list[str]]:
    method, path, body, count = CASES[case]
    approval = manager.approval() | JSON
    async with (
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=manager.tls)) as session,
        AsyncClient(manager.url, **trusting(manager)) as client,
    ):

        async def plain(**more: str) -> int:
            url, headers = manager.url + path, approval | more
            async with session.request(method, url, data=body, headers=headers) as response:
                await response.read()
                return response.status

        async def ours() -> int:
            return (await client.request(method, path, body=body, headers=JSON)).status

        async def blocking() -> int:
            return threaded.request(method, path, body=body, headers=JSON).status

        calls = {
            "aiohttp": plain,
            "aiohttp, with a key": lambda: plain(**{"Idempotency-Key": os.urandom(16).hex()}),
            "AsyncClient": ours,
            "Client": blocking,
        }
        with Client(manager.url, **trusting(manager)) as threaded:
            rounds = [[await cost(call, count) for call in calls.values()] for _ in range(ROUNDS)]
    medians = [
        [*map(statistics.median, zip(*runs, strict=True))] for runs in zip(*rounds, strict=True)
    ]
    bare, keyed = medians[0][1], medians[1][1]
    return [
        [case, name, f"{cpu:.0f}", f"{took:.0f}", f"{took / bare:.2f}", f"{took / keyed:.2f}"]
        for name, (cpu, took) in zip(calls, medians, strict=True)
    ]


def main() -> None:
    with Rig() as rig:
        manager = rig.manager()
        rig.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
        os.sched_setaffinity(0, {LOAD_CORE})
        print_table(
            ["Call", "Client", "CPU, µs", "Elapsed, µs", "Against aiohttp", "With a key"],
            [row for case in CASES for row in uvloop.run(compare(manager, case))],
        )


if __name__ == "__main__":
    main()
