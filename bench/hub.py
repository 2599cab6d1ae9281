"""What each kind of call costs the hub, and so how many busy workers it can serve."""

import argparse
import secrets
import statistics
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from bench.kinds import API_KEYS, MANY_PAYERS, PAYERS, PLAIN, kinds, prepaid
from bench.rig import Rig, Run, cpu_seconds, median, print_table
from bench.stand_ins import WORKERS, Payers, hub_microseconds
from tests.support.manager import Manager

CONNECTIONS = 256  # as four workers would have, each with the front door's 64
_STOOD_IN_FOR: dict[str, Payers] = {
    PLAIN: [("payer", None)],
    MANY_PAYERS: [(f"payer-{n}", None) for n in range(PAYERS)],
    API_KEYS: [(f"payer-{n}", secrets.token_hex(8)) for n in range(PAYERS)],
}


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


def costs_when_busy(load: Callable[[], Run], payers: Payers, rounds: int) -> list[str]:
    """Each stand-in goes at the rate of a real manager on one core, measured just before."""
    workers, hubs = [], []
    for _ in range(rounds):
        workers.append(load())
        with tempfile.TemporaryDirectory() as folder:
            hubs.append(hub_microseconds(Path(folder), payers, workers[-1].rate))
    worker, hub = median(workers).cpu_us, statistics.median(hubs)
    return [f"{worker:.1f}", f"{hub:.2f}", f"{worker / hub:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=[""], help="kinds with this in their name")
    arguments = parser.parse_args()

    def chosen(loads: dict[str, Callable[[], Run]]) -> list[tuple[str, Callable[[], Run]]]:
        return [each for each in loads.items() if any(text in each[0] for text in arguments.only)]

    with Rig() as rig:
        manager = prepaid(rig.manager(workers=2))
        print_table(
            ["Two workers", "Worker, CPU µs", "Hub", "Its busiest thread", "Workers to a hub core"],
            [
                [name, *costs(manager, load, arguments.rounds)]
                for name, load in chosen(kinds(rig, manager, 2, CONNECTIONS))
            ],
        )
    with Rig() as rig:
        print_table(
            [f"{WORKERS} stand-ins", "Worker, CPU µs", "Hub", "Workers to a hub core"],
            [
                [name, *costs_when_busy(load, _STOOD_IN_FOR[name], arguments.rounds)]
                for name, load in chosen(kinds(rig, prepaid(rig.manager()), 2))
                if name in _STOOD_IN_FOR
            ],
        )


if __name__ == "__main__":
    main()
