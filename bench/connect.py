"""What `tollhouse connect` adds to the time to the first token: `python -m bench.connect`.

One caller makes priced calls, by turns with our client and through `connect`, to an app that sends
its first event at once and ends the stream only when that has been timed. Through `connect` it
calls both on a bare socket, which shows `connect` alone, and with aiohttp's client, whose own time
is then counted too.
"""

import asyncio
import json
import statistics
import threading
import time
from collections.abc import AsyncIterator

import aiohttp
import uvloop

from bench.rig import Rig, print_table, pull_all
from tests.support.connect import RunningConnect
from tests.support.manager import Manager, encode_request, tool
from tests.support.scripted_app import Seen
from tollhouse import AsyncClient, Budget, Consent

CALLS = 2000
WARM_UP = 200
PRICE = 5000
CHAT = "/v1/chat/completions"
BODY = json.dumps({"messages": [{"role": "user", "content": "x" * 1000}], "stream": True}).encode()
EVENT = b'data: {"choices":[{"delta":{"content":"Hi"}}]}\n\n'
HEADERS = {"Content-Type": "application/json", "X-Stainless-Retry-Count": "0"}


async def first_token_times(manager: Manager, connect: RunningConnect) -> dict[str, list[float]]:
    timed = threading.Semaphore(0)

    def script(seen: Seen) -> None:
        seen.start_stream()
        seen.chunk(EVENT)
        timed.acquire(timeout=30)
        seen.chunk(b"")

    manager.app.script = script
    consent = Consent(budget=Budget(PRICE * (CALLS + WARM_UP)))
    trust = {"ca": manager.ca, "allow_simulated": True}
    async with (
        AsyncClient(manager.url, token=manager.token(), consent=consent, **trust) as client,
        aiohttp.ClientSession(headers={"Authorization": f"Bearer {connect.api_key}"}) as http,
    ):

        async def direct() -> AsyncIterator[bytes]:
            async with client.stream("POST", CHAT, body=BODY, headers=HEADERS) as answer:
                async for piece in answer:
                    yield piece

        async def connected() -> AsyncIterator[bytes]:
            async with http.post(connect.url + CHAT, data=BODY, headers=HEADERS) as answer:
                async for piece in answer.content.iter_any():
                    yield piece

        address = connect.url.removeprefix("http://")
        reader, writer = await asyncio.open_connection(*address.split(":"))
        request = encode_request(
            "POST", CHAT, HEADERS | {"X-Api-Key": connect.api_key}, BODY, address
        )

        async def bare() -> AsyncIterator[bytes]:
            writer.write(request)
            await reader.readuntil(b"\r\n\r\n")
            while size := int(await reader.readline(), 16):
                yield (await reader.readexactly(size + 2))[:-2]
            await reader.readline()

        names = "Our client", "connect, from a bare socket", "connect, from aiohttp"
        times: dict[str, list[float]] = {name: [] for name in names}
        for _ in range(WARM_UP + CALLS):
            for way, taken in zip((direct, bare, connected), times.values(), strict=True):
                pieces, began = way(), time.perf_counter()
                first = await anext(pieces)
                taken.append((time.perf_counter() - began) * 1e3)
                timed.release()
                if [first, *[piece async for piece in pieces]] != [EVENT]:
                    raise SystemExit(f"an unexpected answer: {first!r}")
        writer.close()
    return {name: taken[WARM_UP:] for name, taken in times.items()}


def main() -> None:
    with Rig() as rig:
        manager = Manager(rig.subfolder(), {"tools": [tool("chat", PRICE, CHAT)]})
        rig.callback(manager.close)
        manager.start()
        connect = rig.enter_context(
            RunningConnect(manager, "--budget", 2 * PRICE * (CALLS + WARM_UP))
        )
        times = uvloop.run(first_token_times(manager, connect))
        if (fees := len(list(pull_all(manager)))) != 3 * (CALLS + WARM_UP):
            raise SystemExit(f"{fees} fees for {3 * (CALLS + WARM_UP)} calls")
    cuts = {name: statistics.quantiles(taken, n=100) for name, taken in times.items()}
    direct = cuts["Our client"]
    for name in list(cuts)[1:]:
        cuts[f"Added by {name}"] = [a - b for a, b in zip(cuts[name], direct, strict=True)]
    rows = [(name, *(f"{each[n - 1]:.2f}" for n in (50, 90, 99))) for name, each in cuts.items()]
    print_table(("First token, ms", "p50", "p90", "p99"), rows)


if __name__ == "__main__":
    main()
