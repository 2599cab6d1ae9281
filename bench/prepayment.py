"""What prepayment costs a call, the manager's memory and an idle pull."""

import argparse
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from bench.ledger import DATABASES, empty_database
from bench.rig import (
    CORES,
    Door,
    Rig,
    family,
    print_table,
    resident_bytes,
    side_by_side,
    taking_turns,
)
from tests.ledger import crowds
from tests.ledger.feeds import ISSUER, MANAGER, MockManager
from tests.support.manager import Manager
from tests.support.platform import Platform
from tollhouse.ledger import Ledger, Puller

PLENTY = 10**11
IDLE_PULLS = 200


@contextmanager
def platform_of(manager: Manager, kind: str = "sqlite", accounts: int = 0) -> Iterator[Platform]:
    with empty_database(kind) as location, Ledger(location) as ledger:
        platform = Platform(ledger, manager)
        crowds.open_accounts(location, accounts, PLENTY)
        yield platform


def priced_calls(workers: int, payer_count: int, rounds: int) -> list[float]:
    """CPU µs a call, without and with holds. Pulling the fees each second counts too."""
    with Rig() as rig:
        both = [rig.manager(cores=CORES[-workers:], workers=workers) for _ in range(2)]
        with platform_of(both[1], accounts=payer_count) as platform:
            platform.pull()
        payers = list(map(crowds.subject, range(payer_count)))
        scripts = {manager: taking_turns(list(map(manager.token, payers))) for manager in both}

        def load(manager: Manager) -> None:
            door, approval = Door.of(manager), manager.approval()
            rig.wrk(door, "/browse", approval, seconds=1, lua=scripts[manager], paid=True)

        costs = side_by_side(both, load, rounds)
        if [manager.metric("tollhouse_prepaid") for manager in both] != [0, 1]:
            raise SystemExit("holds were not on in just one of the two managers")
    return costs


def idle_pull_ms(puller: Puller) -> float:
    """The median, over one connection, once all has been sent."""

    class Pauses(threading.Event):
        """Notes when each pull ends, and starts the next at once."""

        def wait(self, timeout: float | None = None) -> bool:
            ends.append(time.perf_counter())
            if len(ends) > IDLE_PULLS:
                self.set()
            return self.is_set()

    ends: list[float] = []
    puller.run(Pauses())
    if error := puller.results[0].error:
        raise SystemExit(error)
    return statistics.median(ends[n + 1] - ends[n] for n in range(IDLE_PULLS)) * 1e3


def slowest_answer_during(manager: Manager, work: Callable[[], object]) -> float:
    """In ms, of a route that the hub's event loop answers."""
    token, done, waits = manager.operator_token(), threading.Event(), []

    def probe() -> None:
        while not done.wait(0.02):
            started = time.perf_counter()
            manager.admin("GET", "/api/v1/status", token=token)
            waits.append(time.perf_counter() - started)

    thread = threading.Thread(target=probe)
    thread.start()
    try:
        work()
    finally:
        done.set()
        thread.join()
    return max(waits, default=0) * 1e3


def funded_accounts(kind: str, accounts: int) -> list[str]:
    with Rig() as rig:
        manager = rig.manager(cores=CORES, workers=2)
        with platform_of(manager, kind, accounts) as platform:
            started = time.perf_counter()
            slowest = slowest_answer_during(manager, platform.pull)
            seconds = time.perf_counter() - started
            idle = idle_pull_ms(platform.puller())
        for payer, status in ((crowds.subject(accounts - 1), 200), ("stranger", 402)):
            if manager.pay(headers=manager.approval(subject=payer)).status != status:
                raise SystemExit(f"{payer} did not get {status}")
        resident = resident_bytes(manager.process.pid) / 1e6
        memory = f"{resident:.0f} in {len(family(manager.process.pid))} processes"
    return [kind, f"{accounts:,}", f"{seconds:.1f}", f"{slowest:.0f}", memory, f"{idle:.1f}"]


def debtors(kind: str, count: int) -> list[str]:
    """The ledger's side alone, against a stand-in for a manager that takes no balances."""
    with empty_database(kind) as location, Ledger(location) as ledger:
        ledger.register("browser", owner="owner", manager=MANAGER, issuer=ISSUER)
        crowds.open_accounts(location, count, -5000)
        manager = MockManager()
        idle = idle_pull_ms(Puller(ledger, [MANAGER], lambda _: manager))
    if len(manager.blocked["payers"]) != count:
        raise SystemExit("the debtors were not all blocked")
    return [kind, f"{count:,}", f"{idle:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", choices=DATABASES, help="default: both")
    parser.add_argument("--accounts", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    kinds = [arguments.database] if arguments.database else DATABASES

    rows = []
    for workers, payers in ((1, 1), (1, 1000), (2, 1), (2, 1000)):
        plain, prepaid = priced_calls(workers, payers, arguments.rounds)
        change = f"{prepaid / plain - 1:+.1%}"
        rows.append([workers, f"{payers:,}", f"{plain:.1f}", f"{prepaid:.1f} ({change})"])
    print_table(["Workers", "Payers", "CPU µs a priced call", "With holds"], rows)

    headings = ["First sync, s", "Slowest answer meanwhile, ms", "Resident MB", "Idle pull, ms"]
    print_table(
        ["Database", "Funded accounts", *headings],
        [funded_accounts(kind, count) for kind in kinds for count in (10, arguments.accounts)],
    )
    print_table(
        ["Database", "Blocked payers", "Idle pull, ms"],
        [debtors(kind, count) for kind in kinds for count in (10, arguments.accounts // 5)],
    )


if __name__ == "__main__":
    main()
