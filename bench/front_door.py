"""Tollhouse against Caddy and nginx with no gate, in turn, each on the same one core."""

import argparse
import threading
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial

from bench import peers
from bench.handshakes import new_connections
from bench.kinds import KEYED, MANY_KEYED, PLAIN, kinds, prepaid
from bench.rig import (
    CORES,
    MIB,
    TOOLS,
    Door,
    Rig,
    Run,
    meanwhile,
    median,
    print_table,
)
from tests.ledger.backlog import prefill
from tests.support.manager import Manager, tool

NEARLY_FULL = 700_000  # of 1,000,000, which leaves room for the fees of a run
SECONDS_TO_FILL = 400  # 1 GiB of kept answers, at a quarter of the usual rate
# Three rounds would leave these ratios a tenth either way.
HEADLINE = ("64 connections: priced", "64 connections: Caddy", KEYED)
HEADLINE_REPEATS = 11


@dataclass(frozen=True)
class Case:
    name: str
    run: Callable[[], Run]
    against: str | None = None  # the case that its ratios are to


def oldest_fee(manager: Manager) -> tuple[int, str]:
    page = manager.feed("limit=1")
    return page["api_fees"][0]["seq"], page["epoch"]


def acknowledge_down_to(manager: Manager, backlog: int) -> None:
    seq, epoch = oldest_fee(manager)
    surplus = max(0, int(manager.metric("tollhouse_fee_backlog")) - backlog)
    manager.feed(f"limit=1&ack={seq - 1 + surplus}&epoch={epoch}")


def pull_steadily(manager: Manager, stop: threading.Event) -> None:
    """Pulls and acknowledges 16,000 fees a second."""
    seq, epoch = oldest_fee(manager)
    while not stop.wait(0.5):
        # Not parsed, since this shares a core with wrk.
        manager.admin("GET", f"/api/v1/api-fees?limit=8000&ack={seq}&epoch={epoch}")
        seq += 8000


class Contest:
    """Three fresh front doors, so that the memory of one group of cases is not another's."""

    def __init__(self, rig: Rig, what: str) -> None:
        self.manager = prepaid(rig.manager())
        self.ours, self.approved = Door.of(self.manager), self.manager.approval()
        self._peers = peers.caddy(rig, rig.app_port), peers.nginx(rig, rig.app_port)
        self._what = what

    def case(self, name: str, run: Callable[[], Run]) -> Case:
        return Case(f"{self._what}: {name}", run, f"{self._what}: Caddy")

    def all_three(self, run: Callable[..., Run]) -> Iterator[Case]:
        for door in (self.ours, *self._peers):
            name = "priced" if door is self.ours else door.name
            yield self.case(name, partial(run, door, headers=self.approved))


def cases(rig: Rig, seconds: int) -> Iterator[Case]:
    for count in (64, 1, 1000):
        contest = Contest(rig, f"{count:,} connection{'s' * (count > 1)}")
        ours, approved = contest.ours, contest.approved
        # A thousand handshakes would weigh too much in a short run.
        wrk = partial(rig.wrk, connections=count, seconds=seconds * (4 if count > 64 else 1))
        priced = partial(wrk, path="/browse", headers=approved, paid=True)
        yield from contest.all_three(priced)
        yield contest.case("free", partial(wrk, ours, "/free", approved))
        unapproved = {"Authorization": approved["Authorization"]}
        yield contest.case("refused", partial(wrk, ours, "/browse", unapproved, refused=True))
        if count == 64:
            yield from variations(rig, contest.manager, priced, seconds)

    yield from Contest(rig, "New connections").all_three(partial(new_connections, seconds=seconds))
    bulk = partial(rig.wrk, connections=8, seconds=seconds, paid=True)
    yield from Contest(rig, "1 MiB down").all_three(partial(bulk, path="/download", body=b""))
    yield from Contest(rig, "1 MiB up").all_three(partial(bulk, path="/upload", body=bytes(MIB)))


def variations(
    rig: Rig, manager: Manager, priced: Callable[..., Run], seconds: int
) -> Iterator[Case]:
    caddy, plain = "64 connections: Caddy", "64 connections: priced"

    for name, run in kinds(rig, manager, seconds).items():
        if name != PLAIN:
            yield Case(name, run, caddy)

    @cache
    def with_answers_evicted() -> Callable[[], Run]:
        """As on any manager that has been busy for long."""
        load = kinds(rig, busy := prepaid(rig.manager()), seconds)[MANY_KEYED]
        for _ in range(SECONDS_TO_FILL // seconds):
            load()
            if busy.metric("tollhouse_share_full_total", share="stored_bytes", action="cut"):
                break
        else:
            raise SystemExit(f"The store of answers was not full after {SECONDS_TO_FILL} s.")
        for _ in range(10):  # the first evictions are of neighbours
            load()
        return load

    yield Case(f"{MANY_KEYED}, and a full store", lambda: with_answers_evicted()(), caddy)

    def on(other: Manager, **door: bool) -> Callable[[], Run]:
        return partial(priced, replace(Door.of(prepaid(other)), **door), headers=other.approval())

    tools = [*TOOLS, *(tool(f"tool{n}", n + 1) for n in range(1000 - len(TOOLS)))]
    yield Case("1,000 tools", on(rig.manager(tools)), plain)

    full = rig.manager(start=False)
    prefill(full, NEARLY_FULL, ["payer"])
    adding_to_backlog = on(full.start(), keeps_backlog=True)

    def nearly_full(pulled: bool) -> Run:
        acknowledge_down_to(full, NEARLY_FULL)
        with meanwhile(partial(pull_steadily, full)) if pulled else nullcontext():
            return adding_to_backlog()

    yield Case("Nearly full ring", partial(nearly_full, False), plain)
    yield Case("Nearly full ring, being pulled", partial(nearly_full, True), plain)
    yield Case("Two workers on that core", on(rig.manager(workers=2)), plain)
    yield Case(
        "Two workers, sharing wrk's core too", on(rig.manager(cores=CORES, workers=2)), plain
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=2, help="of each run")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=[""], help="cases with this in their name")
    arguments = parser.parse_args()

    with Rig() as rig:
        every = list(cases(rig, arguments.seconds))
        named = [case for case in every if any(text in case.name for text in arguments.only)]
        needed = {case.against for case in named}
        chosen = [case for case in every if case in named or case.name in needed]
        every_run: dict[str, list[Run]] = {case.name: [] for case in chosen}
        for round_number in range(max(arguments.repeats, HEADLINE_REPEATS)):
            for case in chosen:
                if round_number < arguments.repeats or case.name in HEADLINE:
                    try:
                        every_run[case.name].append(case.run())
                    except SystemExit as failure:
                        raise SystemExit(f"{case.name}: {failure}") from None
    runs = {name: median(each) for name, each in every_run.items()}
    rows = []
    for case in chosen:
        run, base = runs[case.name], runs.get(case.against or "")
        if case.against and case.against.endswith("Caddy"):
            ratio = f"{run.rate / base.rate:.2f}" if base else ""
        else:
            ratio = f"CPU {run.cpu_us / base.cpu_us - 1:+.0%}" if base else ""
        figures = f"{run.cpu_us:.0f}", f"{run.p50_ms:.2f}", f"{run.p99_ms:.2f}"
        rows.append([case.name, f"{run.rate:,.0f}", ratio, *figures, f"{run.resident_mb:.0f}"])
    print_table(["Case", "Calls/s", "Ratio", "CPU µs", "p50 ms", "p99 ms", "Resident MB"], rows)


if __name__ == "__main__":
    main()
