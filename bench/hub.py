"""What each kind of call costs the hub, and so how many busy workers it can serve."""

import argparse
import secrets
import statistics
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from bench.kinds import (
    API_KEYS,
    KEYED,
    MANY_PAYERS,
    OVER_MCP,
    PAYERS,
    PLAIN,
    RECEIPTS,
    kinds,
    prepaid,
)
from bench.rig import Rig, Run, cpu_seconds, print_table
from bench.stand_ins import Crowd, Keyed, Unkeyed, hub_under
from tests.support.manager import Manager

CONNECTIONS = 256  # as four workers would have, each with the front door's 64
_ONE = [("payer", None)]
_CROWDS = [
    # A whole answer carries its own receipt, so these three hand in nothing but fees.
    *((name, Crowd(Unkeyed, 32, _ONE)) for name in (PLAIN, RECEIPTS, OVER_MCP)),
    (MANY_PAYERS, Crowd(Unkeyed, 32, [(f"payer-{n}", None) for n in range(PAYERS)])),
    (API_KEYS, Crowd(Unkeyed, 32, [(f"payer-{n}", secrets.token_hex(8)) for n in range(PAYERS)])),
    (KEYED, Crowd(Keyed, 4, _ONE)),
    (KEYED, Crowd(Keyed, 16, _ONE)),
]


def by_thread(pid: int) -> Counter[str]:
    """Nanoseconds on a core."""
    stats = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return Counter({path.parent.name: int(path.read_text().split()[0]) for path in stats})


def costs(manager: Manager, load: Callable[[], Run], rounds: int) -> list[str]:
    """Each load ends by pulling and acknowledging its fees, so that counts too."""
    pid = manager.process.pid
    load()
    charged = manager.metric("tollhouse_credits_charged_total")
    threads, everything = by_thread(pid), cpu_seconds(pid)
    for _ in range(rounds):
        load()
    threads, everything = by_thread(pid) - threads, cpu_seconds(pid) - everything
    calls = (manager.metric("tollhouse_credits_charged_total") - charged) / 5000
    hub, busiest = (each / calls / 1e3 for each in (threads.total(), max(threads.values())))
    worker = everything * 1e6 / calls - hub
    return [*(f"{us:.1f}" for us in (worker, hub, busiest)), f"{worker / hub:.1f}"]


def costs_when_busy(
    manager: Manager, load: Callable[[], Run], crowd: Crowd, rounds: int
) -> list[str]:
    """A worker's cost is that of the event loop of a manager on one core, measured just before."""
    pid, measured = manager.process.pid, []
    for _ in range(rounds):
        before, run = by_thread(pid), load()
        threads = by_thread(pid) - before
        worker = run.cpu_us * threads[str(pid)] / threads.total()
        with tempfile.TemporaryDirectory() as folder:
            measured.append((worker, *hub_under(crowd, 1e6 / worker, Path(folder))))
    worker, hub, rate = map(statistics.median, zip(*measured, strict=True))
    return [
        str(crowd.workers),
        f"{rate:,.0f}",
        f"{worker:.1f}",
        f"{hub:.2f}",
        f"{worker / hub:.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=[""], help="kinds with this in their name")
    arguments = parser.parse_args()

    def is_chosen(name: str) -> bool:
        return any(text in name for text in arguments.only)

    with Rig() as rig:
        manager = prepaid(rig.manager(workers=2))
        print_table(
            ["Two workers", "Worker, CPU µs", "Hub", "Its busiest thread", "Workers to a hub core"],
            [
                [name, *costs(manager, load, arguments.rounds)]
                for name, load in kinds(rig, manager, 2, CONNECTIONS).items()
                if is_chosen(name)
            ],
        )
    with Rig() as rig:
        loads = kinds(rig, manager := prepaid(rig.manager()), 2)
        print_table(
            ["Call", "Stand-ins", "Calls/s", "Worker, CPU µs", "Hub", "Workers to a hub core"],
            [
                [name, *costs_when_busy(manager, loads[name], crowd, arguments.rounds)]
                for name, crowd in _CROWDS
                if is_chosen(name)
            ],
        )


if __name__ == "__main__":
    main()
