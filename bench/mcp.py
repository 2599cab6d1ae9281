"""Priced MCP calls against plain priced calls, on one manager, in alternating rounds."""

import json

from bench.rig import REQUEST_BODY, Door, Rig, median, print_table
from tests.support.mcp import APPROVED, PATH, bearer, envelope, routing, tool_call

ROUNDS = 3


def main() -> None:
    with Rig() as rig:
        manager = rig.manager()
        signed_in = bearer(manager) | {"Content-Type": "application/json"}
        rows = []
        for size, body in (
            ("256 B", REQUEST_BODY),
            ("64 KiB", json.dumps({"url": "x" * 65_525}).encode()),
        ):

            def message(meta: object, body: bytes = body) -> bytes:
                return json.dumps(tool_call("browse", json.loads(body), meta)).encode()

            loads = {
                "Plain": ("/browse", signed_in | manager.approval(), body),
                "MCP, handshake era": (PATH, signed_in, message(APPROVED)),
                "MCP, 2026-07-28": (PATH, signed_in | routing(), message(APPROVED | envelope())),
            }
            rounds = [
                [
                    rig.wrk(Door.of(manager), path, headers, body=sent, seconds=2, paid=True)
                    for path, headers, sent in loads.values()
                ]
                for _ in range(ROUNDS)
            ]
            runs = [median(each) for each in zip(*rounds, strict=True)]
            for name, run in zip(loads, runs, strict=True):
                ratio = run.rate / runs[0].rate
                rows.append([name, size, f"{run.rate:,.0f}", f"{ratio:.2f}", f"{run.cpu_us:.0f}"])
    print_table(["Priced call", "Arguments", "Calls/s", "Against plain", "CPU µs a call"], rows)


if __name__ == "__main__":
    main()
