"""What an honest payer waits beside each kind of flood, with the shipped limits.

The manager has one worker on one core. The flood runs in a process of its own, from the payer's own
address, on the other core with the payer and the apps.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import multiprocessing
import os
import resource
import secrets
import socket
import statistics
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, replace

import uvloop

from bench.prepayment import PLENTY, platform_of
from bench.rig import LOAD_CORE, MIB, REQUEST_BODY, TOOLS, Rig, free_port, meanwhile, print_table
from bench.rig import resident_bytes as resident
from tests.proxy.protocols.sealed.peer import Session
from tests.support.manager import Manager, encode_request, read_response, tool
from tests.support.mcp import APPROVED, PATH, tool_call
from tollhouse.attestation.sealed.channel import MAX_ENVELOPE_BYTES
from tollhouse.wire.keys import new_series, series_key

JSON = {"Content-Type": "application/json"}
NESTED = b'{"":' * 55 + b"0" + b"}" * 55
LONGEST_SECONDS = 60  # of any flood
QUEUE = 16_000  # fees; more than the honest payer makes in that time
Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@dataclass(frozen=True)
class Flood:
    name: str
    # Returns once it has done its worst. What it opened stays open for a while after that.
    run: Callable[[Manager], Awaitable[object]]
    large_call: bool = False  # whether the payer sends 500 KB over MCP, in place of a small call
    config: Callable[[], dict[str, object]] = dict
    prepaid: bool = False  # whether a ledger settles the manager meanwhile


def connect(manager: Manager, host: str = "localhost") -> Awaitable[Stream]:
    return asyncio.open_connection("127.0.0.1", manager.port, ssl=manager.tls, server_hostname=host)


async def at_once(width: int, total: int, one: Callable[[], Awaitable[object]]) -> list[object]:
    async def some() -> list[object]:
        results = []
        for _ in range(total // width):
            with contextlib.suppress(OSError, EOFError):
                results.append(await one())
        return results

    return await asyncio.gather(*(some() for _ in range(width)))


def repeating(
    width: int,
    total: int,
    request: Callable[[Manager], Callable[[], bytes]],
    host: str = "localhost",
):
    """Each of `width` connections sends a request, and waits for its answer."""

    async def run(manager: Manager) -> None:
        make = request(manager)

        async def connection() -> None:
            reader, writer = await connect(manager, host)
            for _ in range(total // width):
                writer.write(make())
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))

        await at_once(width, width, connection)

    return run


def abandoning(total: int, target: str):
    async def run(manager: Manager) -> None:
        approval = manager.approval(subject="flooder")

        async def one() -> None:
            _, writer = await connect(manager, "slow.test")
            headers = approval | {"Idempotency-Key": secrets.token_hex(16)}
            writer.write(encode_request("GET", target, headers, host="slow.test"))
            await asyncio.sleep(0.005)
            writer.close()

        await at_once(20, total, one)

    return run


async def silent_sockets(manager: Manager) -> list[socket.socket]:
    return [socket.create_connection(("127.0.0.1", manager.port)) for _ in range(10_050)]


def never_finishing(count: int, request: Callable[[Manager], bytes]):
    async def run(manager: Manager) -> list[object]:
        unfinished = request(manager)[:-1]

        async def one() -> Stream:
            reader, writer = await connect(manager)
            writer.write(unfinished)
            await writer.drain()
            return reader, writer

        return await at_once(count, count, one)

    return run


def costly(value: Callable[[], bytes]):
    def request(_manager: Manager) -> Callable[[], bytes]:
        message = b'{"jsonrpc":"2.0","id":1,"method":"ping","params":{"inputResponses":{"a":%b}}}'
        encoded = encode_request("POST", PATH, JSON, message % value())
        return lambda: encoded

    return repeating(32, 160, request)


def members(count: int, value: bytes = b"0") -> bytes:
    return b"{%b}" % b",".join(b'"%x":%b' % (number, value) for number in range(count))


def fresh_keys(manager: Manager) -> Callable[[], bytes]:
    approval = manager.approval(subject="flooder")
    return lambda: encode_request(
        "POST", "/browse", approval | {"Idempotency-Key": os.urandom(9).hex()}
    )


def anonymous(headers: dict[str, str]):
    request = encode_request("POST", "/browse", headers)
    return repeating(32, 32_000, lambda _: lambda: request)


async def refusals_by_a_full_queue(manager: Manager) -> None:
    for total, headers in ((QUEUE + 32, manager.approval(subject="flooder")), (32_000, {})):
        request = encode_request("POST", "/browse", headers, host="other.test")
        await repeating(32, total, lambda _, sent=request: lambda: sent, "other.test")(manager)
    if manager.request("POST", "/browse", host="other.test").code != "billing_backlog":
        raise SystemExit("the queue was not full")


def unknown_receipts(manager: Manager) -> Callable[[], bytes]:
    headers = manager.approval(subject="flooder")
    return lambda: encode_request("GET", f"/__privasys/receipts/{os.urandom(16).hex()}", headers)


def unknown_keys(manager: Manager) -> Callable[[], bytes]:
    headers = manager.approval(subject="flooder")
    store = manager.request("GET", "/__privasys/manifest").headers["X-Tollhouse-Store"]

    def ask() -> bytes:
        question = {"key": os.urandom(16).hex(), "sent": {"store": store, "seconds_ago": 0}}
        return encode_request("POST", "/__privasys/charges", headers, json.dumps(question).encode())

    return ask


def new_subjects(manager: Manager) -> Callable[[], bytes]:
    approvals = [manager.approval(subject=f"stranger-{number}") for number in range(16_000)]
    return lambda: encode_request("POST", "/browse", approvals.pop())


def largest_envelope(manager: Manager) -> bytes:
    return replace(Session(manager).bare(), envelope=bytes(MAX_ENVELOPE_BYTES)).encoded()


FLOODS = (
    Flood("None", lambda _: asyncio.sleep(0)),
    Flood("11,000 abandoned keyed calls to a slow tool", abandoning(11_000, "/never")),
    Flood("10,050 silent sockets", silent_sockets),
    Flood("1,100 abandoned keyed calls with 1 MiB answers", abandoning(1100, "/late")),
    Flood(
        "One payer fills a table of 10,000 keys",
        repeating(32, 32_000, fresh_keys),
        config=lambda: {"limits": {"stored_keys": 10_000}},
    ),
    Flood("4 MiB of 830,000 strings", costly(lambda: b"[%b]" % b",".join([b'"ab"'] * 830_000))),
    Flood("4 MiB of 410,000 keys", costly(lambda: members(410_000))),
    Flood("4 MiB of 4,299-digit integers", costly(lambda: members(970, b"7" * 4299))),
    Flood(
        "4 MiB of as many keys as are allowed",
        costly(lambda: members(49_000, b'"%b"' % (b"x" * 70))),
    ),
    Flood("127 KB of nested objects", costly(lambda: b"[%b]" % b",".join([NESTED] * 460))),
    Flood(
        "32 MCP uploads that never finish",
        never_finishing(32, lambda _: encode_request("POST", PATH, JSON, bytes(4 * MIB))),
        large_call=True,
    ),
    Flood("8 sealed uploads that never finish", never_finishing(8, largest_envelope), True),
    Flood("30 KB tokens of dots", anonymous({"Authorization": "Bearer " + "." * 30_000})),
    Flood("Anonymous refusals", anonymous({})),
    Flood(
        "Anonymous refusals by a full fee queue",
        refusals_by_a_full_queue,
        config=lambda: {"fees": {"capacity": QUEUE}},
    ),
    Flood("Fetches of unknown receipts", repeating(32, 32_000, unknown_receipts)),
    Flood("Questions about unknown keys", repeating(32, 32_000, unknown_keys)),
    Flood("16,000 new subjects with no credit", repeating(32, 16_000, new_subjects), prepaid=True),
)


async def slow_app(port: int) -> None:
    """Answers /late with 1 MiB once its caller has left, and /never not at all."""

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        ended = OSError, EOFError, asyncio.CancelledError
        with contextlib.suppress(*ended), contextlib.closing(writer):
            if b"/late" in await reader.readuntil(b"\r\n\r\n"):
                await asyncio.sleep(0.1)
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (MIB, bytes(MIB)))
            await reader.read(1)

    await asyncio.start_server(serve, "127.0.0.1", port, backlog=4096)


def run_flood(flood: Flood, manager: Manager, slow_port: int) -> None:
    async def main() -> None:
        await slow_app(slow_port)
        async with asyncio.timeout(LONGEST_SECONDS):
            opened = await flood.run(manager)
        await asyncio.sleep(3)
        del opened

    os.nice(5)  # or the payer would be waiting for its own core, and not for the manager
    uvloop.run(main())


def honest_calls(manager: Manager, large: bool) -> Iterator[float]:
    """The milliseconds of each keyed, paid call to the other app. Every tenth connects anew."""
    approval = manager.approval() | JSON
    message = json.dumps(tool_call(arguments={"text": "x" * 500_000}, meta=APPROVED)).encode()
    target, body = (PATH, message) if large else ("/browse", REQUEST_BODY)
    series, numbers = new_series(), itertools.count()
    while True:
        began = time.perf_counter()
        with manager.connect() as sock:
            for _ in range(10):
                headers = approval | {"Idempotency-Key": series_key(series, next(numbers))}
                sock.sendall(encode_request("POST", target, headers, body))
                if not (answer := read_response(sock)).charged:
                    raise SystemExit(f"the honest payer got {answer.status} {answer.body[:200]!r}")
                yield (time.perf_counter() - began) * 1e3
                time.sleep(0.005)
                began = time.perf_counter()


def measure(flood: Flood) -> list[object]:
    with Rig() as rig:
        manager, slow_port = rig.manager(TOOLS, start=False, **flood.config()), free_port()
        slow = {"tools": [tool("never", 5000), tool("late", 5000)]}
        upstream = f"http://127.0.0.1:{slow_port}"
        manager.config["apps"].append(manager.entry(slow, "slow", "slow.test", upstream=upstream))
        other = manager.entry(
            {"tools": TOOLS}, "other", "other.test", upstream=f"http://127.0.0.1:{rig.app_port}"
        )
        manager.config["apps"].append(other)
        manager.start()
        forking = multiprocessing.get_context("fork")
        flooder = forking.Process(target=run_flood, args=(flood, manager, slow_port))
        if flood.prepaid:
            platform = rig.enter_context(platform_of(manager))
            platform.fund(payer=PLENTY)
        flooder.start()
        rig.callback(flooder.kill)
        if flood.prepaid:
            rig.enter_context(meanwhile(platform.puller().run))
        waits, peak = [], 0
        for wait in honest_calls(manager, flood.large_call):
            waits.append(wait)
            if len(waits) % 10 == 1:
                peak = max(peak, resident(manager.process.pid))
            if not flooder.is_alive():
                break
        if flooder.exitcode:
            raise SystemExit(f"the flood failed: {flood.name}")
        full = manager.metric("tollhouse_share_full_total")
        p99 = statistics.quantiles(waits, n=100)[98]
        figures = (
            f"{statistics.median(waits):.1f}",
            f"{p99:.0f}",
            f"{max(waits):.0f}",
            f"{peak / 1e6:.0f}",
        )
        return [flood.name, f"{len(waits):,}", *figures, f"{full:,.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="floods with this in their name")
    only = parser.parse_args().only
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 2**20), hard))
    os.sched_setaffinity(0, {LOAD_CORE})
    print_table(
        ["Flood", "Honest calls", "p50 ms", "p99 ms", "Worst ms", "Peak MB", "Refused or cut"],
        [measure(flood) for flood in FLOODS if only in flood.name],
    )


if __name__ == "__main__":
    main()
