"""What each kind of call costs the hub, and so how many busy workers it can serve."""

import argparse
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from bench.kinds import kinds, prepaid
from bench.rig import Rig, Run, cpu_seconds, print_table
from tests.support.manager import Manager

CONNECTIONS = 256  # as four workers would have, each with the front door's 64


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--only", nargs="+", default=[""], help="kinds with this in their name")
    arguments = parser.parse_args()
    with Rig() as rig:
        manager = prepaid(rig.manager(workers=2))
        rows = [
            [name, *costs(manager, load, arguments.rounds)]
            for name, load in kinds(rig, manager, 2, CONNECTIONS).items()
            if any(text in name for text in arguments.only)
        ]
    headings = ["Call", "Worker, CPU µs", "Hub", "Its busiest thread", "Workers to one hub core"]
    print_table(headings, rows)


if __name__ == "__main__":
    main()
