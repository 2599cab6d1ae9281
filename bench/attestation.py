"""What attestation costs: `python -m bench.attestation`.

The manager has one core, and the client or wrk the other. Evidence is the simulator's, either
at once or after the second that hardware takes.
"""

import asyncio
import contextlib
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import uvloop

from bench.rig import (
    LOAD_CORE,
    Door,
    Rig,
    cpu_seconds,
    print_table,
)
from tests.support.manager import Manager
from tollhouse import AsyncClient, Budget, Consent
from tollhouse.attestation.encoding import b64u, sha256

JSON = {"Content-Type": "application/json"}


def trusting(manager: Manager) -> dict[str, object]:
    consent = Consent(budget=Budget(10**15))
    return {"ca": manager.ca, "allow_simulated": True, "token": manager.token(), "consent": consent}


async def attest_many(manager: Manager, total: int, at_once: int) -> list[object]:
    """Each is a new connection, with every check made."""
    options = trusting(manager) | {"max_connections": at_once, "reattest_seconds": 0}
    async with AsyncClient(manager.url, **options) as client:
        served, started = cpu_seconds(manager.process.pid), time.perf_counter()
        results = await asyncio.gather(*(client.attest() for _ in range(total)))
        seconds = time.perf_counter() - started
        served = cpu_seconds(manager.process.pid) - served
    quotes = len({each.presented.evidence for each in results})
    return [f"{seconds:.2f}", f"{total / seconds:,.0f}", quotes, f"{served / total * 1e3:.2f}"]


def connections(fast: Manager, slow: Manager) -> None:
    cases = (
        ("300, one at a time", fast, 300, 1),
        ("1,000, 64 at a time", fast, 1000, 64),
        ("500 at once, one-second quotes", slow, 500, 500),
    )
    print_table(
        ["New attested connections", "Seconds", "A second", "Quotes", "Manager's CPU each, ms"],
        [[name, *uvloop.run(attest_many(*case))] for name, *case in cases],
    )


async def ask_until(stop: threading.Event, manager: Manager, mode: str, reconnect: bool) -> None:
    async with AsyncClient(manager.url, **trusting(manager)) as client:
        leaf = b64u(sha256((await client.attest()).session.key))
    ask = {"v": 2, "mode": mode, "leaf": leaf, "context": b64u(bytes(32))}
    connector = aiohttp.TCPConnector(ssl=manager.tls, force_close=reconnect)

    async def loop(session: aiohttp.ClientSession) -> None:
        while not stop.is_set():
            async with session.post(f"{manager.url}/__privasys/attest", json=ask) as response:
                await response.read()
                if response.status not in (200, 503):
                    raise RuntimeError(f"the flood was answered {response.status}")

    async with aiohttp.ClientSession(connector=connector) as session:
        await asyncio.gather(*(loop(session) for _ in range(64)))


@contextlib.contextmanager
def flood(manager: Manager, mode: str, reconnect: bool) -> Iterator[None]:
    """64 callers who ask for evidence as fast as they are answered.

    Not wrk, which spins while it waits for a handshake and so starves the paying wrk of its core.
    """
    stop = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        flooding = thread.submit(uvloop.run, ask_until(stop, manager, mode, reconnect))
        try:
            time.sleep(2)
            yield
        finally:
            stop.set()
        flooding.result()


def floods(rig: Rig, fast: Manager, slow: Manager) -> None:
    rows = []
    for name, manager, mode, reconnect in (
        ("challenges, one-second quotes", slow, "challenge", False),
        ("challenges, instant quotes", fast, "challenge", False),
        ("challenges on new connections", fast, "challenge", True),
        ("batched, instant quotes", fast, "batched", False),
    ):
        paying = (Door.of(manager), "/browse", manager.approval() | JSON)
        calm = rig.wrk(*paying, paid=True).rate
        with flood(manager, mode, reconnect):
            flooded = rig.wrk(*paying, paid=True).rate
        rows.append([name, f"{calm:,.0f}", f"{flooded:,.0f}", f"{flooded / calm:.2f}"])
    print_table(["Flood", "Paid calls/s before", "During", "Ratio"], rows)


def main() -> None:
    with Rig() as rig:
        fast, slow = rig.manager(), rig.manager(attestation={"simulated_quote_seconds": 1})
        rig.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
        os.sched_setaffinity(0, {LOAD_CORE})
        connections(fast, slow)
        floods(rig, fast, slow)


if __name__ == "__main__":
    main()
