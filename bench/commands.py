"""How long each command takes, from the start of its process to its end.

`serve` is timed until it listens, and its CPU includes its workers'.
"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from bench.rig import cpu_seconds, print_table
from tests.support.manager import Manager, tool

ROUNDS = 5
TOLLHOUSE = Path(sys.executable).with_name("tollhouse")
SCHEMA = {"type": "object", "properties": {"url": {"type": "string"}}}

Seconds = tuple[float, float]  # elapsed, and of CPU


def manifest_of(tools: int) -> dict[str, object]:
    described = {"description": "Reads a page.", "inputSchema": SCHEMA}
    return {"tools": [tool(f"tool{number}", 5000) | described for number in range(tools)]}


def run(*command: object) -> Seconds:
    def used() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before, began = used(), time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return time.perf_counter() - began, used() - before


def serve(manager: Manager, workers: int) -> Seconds:
    manager.stop()
    manager.config["workers"] = workers
    began = time.perf_counter()
    manager.start()
    return time.perf_counter() - began, cpu_seconds(manager.process.pid)


def steps(folder: Path, manager: Manager, tools: int) -> dict[str, Callable[[], Seconds]]:
    (folder / "token").write_text(manager.token())
    (folder / "manifest.json").write_text(json.dumps(manifest_of(tools)))
    trust = "--ca", manager.ca, "--allow-simulated", "--token-file", folder / "token"
    ledger = "ledger", "--db", folder / "ledger.db"
    run(TOLLHOUSE, *ledger, "topup", "payer", 5000)
    command = partial(partial, run, TOLLHOUSE)
    return {
        "Python alone": partial(run, sys.executable, "-c", ""),
        "`--version`": command("--version"),
        "`--help`": command("--help"),
        "`call`": command("call", f"{manager.url}/tool0", "--max-price", 5000, *trust),
        "`tools`": command("tools", manager.url, *trust),
        "`manifest lint`": command("manifest", "lint", folder / "manifest.json"),
        "`ledger balances`": command(*ledger, "balances"),
        "`import` of the client": partial(
            run, sys.executable, "-c", "from tollhouse import Client"
        ),
        "`serve`, one worker": partial(serve, manager, 1),
        "`serve`, two workers": partial(serve, manager, 2),
    }


def main() -> None:
    rows: dict[str, list[str]] = {}
    for tools in (1, 500):
        with (
            tempfile.TemporaryDirectory() as folder,
            closing(Manager(Path(folder), manifest_of(tools))) as manager,
        ):
            for name, step in steps(Path(folder), manager.start(), tools).items():
                runs = [step() for _ in range(ROUNDS)]
                medians = map(statistics.median, zip(*runs, strict=True))
                rows.setdefault(name, []).extend(f"{each * 1e3:.0f}" for each in medians)
    print_table(
        ["Command", "One tool, ms", "CPU ms", "500 tools, ms", "CPU ms"],
        [[name, *figures] for name, figures in rows.items()],
    )


if __name__ == "__main__":
    main()
