"""How fast fees settle: `python -m bench.ledger`. With `--reports`, how fast they are read.

Call ids are random, commits are synced, and both databases have their default settings.
"""

import argparse
import multiprocessing
import random
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, date, datetime
from pathlib import Path

import httpx
import msgspec

from bench import ledger_history
from bench.rig import CORES, Door, Rig, print_table
from tests.ledger import postgres
from tests.ledger.backlog import prefill
from tests.ledger.feeds import raw_connection
from tests.support.issuer import RunningIssuer
from tests.support.manager import Manager
from tollhouse.background import in_background
from tollhouse.ledger import Ledger, read_page
from tollhouse.ledger.feed import MAX_PAGE
from tollhouse.ledger.server.running import Settings, serving
from tollhouse.tokens.rules import Rules

DATABASES = ("sqlite", "postgresql")
MANAGER, ISSUER = "https://manager.example", "https://id.example"
PAYERS = [f"payer-{number:04}" for number in range(1000)]
APPS = [f"app-{number}" for number in range(10)]
PRICE = 5000
WINDOW = 200_000  # events, enough to span several checkpoints


@dataclass(frozen=True)
class Window:
    """The events around one size of ledger."""

    size: int
    rate: float  # events a second
    cpu_microseconds: float  # for each event, in this process, so without PostgreSQL's own
    peak_megabytes: int


@contextmanager
def empty_database(kind: str) -> Iterator[str]:
    if kind == "sqlite":
        with tempfile.TemporaryDirectory() as folder:
            yield f"{folder}/ledger.db"
        return
    if (programs := postgres.find_programs()) is None:
        sys.exit("PostgreSQL's initdb was not found")
    with postgres.running(programs) as server:
        yield server.new_database()


def _fund_payers(ledger: Ledger) -> None:
    """Half of them, so that debts and blocked payers are part of the work."""
    for payer in PAYERS[::2]:
        ledger.topup(payer, 10**9)


def _check(ledger: Ledger, events: int) -> None:
    audit = ledger.audit()
    if not audit.ok or audit.fees != events:
        raise RuntimeError(f"{events:,} events did not settle as they should: {audit}")


def _page(after: int, count: int) -> bytes:
    events = [
        {
            "seq": after + number,
            "app": random.choice(APPS),
            "function": "browse",
            "call_id": random.randbytes(16).hex(),
            "caller_sub": random.choice(PAYERS),
            "credits": PRICE,
            "time": datetime.now(UTC),
            "image_digest": "sha256:" + "ab" * 32,
            "issuer": ISSUER,
        }
        for number in range(1, count + 1)
    ]
    return msgspec.json.encode({"api_fees": events, "epoch": "benchmark", "more": True})


def _settle(location: str, sizes: tuple[int, ...], page_size: int) -> list[Window]:
    windows, settled = [], 0
    with Ledger(location) as ledger:
        for app in APPS:
            ledger.register(app, owner=f"owner of {app}", manager=MANAGER, issuer=ISSUER)
        _fund_payers(ledger)

        def settle_up_to(total: int) -> tuple[float, float]:
            nonlocal settled
            seconds = cpu = 0.0
            while settled < total:
                body = _page(settled, min(page_size, total - settled))
                started, cpu_started = time.perf_counter(), time.process_time()
                settled += ledger.settle(MANAGER, read_page(body)).settled
                seconds += time.perf_counter() - started
                cpu += time.process_time() - cpu_started
            return seconds, cpu

        for size in sizes:
            settle_up_to(size - WINDOW // 2)
            seconds, cpu = settle_up_to(size + WINDOW // 2)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
            windows.append(Window(size, WINDOW / seconds, cpu / WINDOW * 1e6, peak))
        _check(ledger, settled)
    return windows


def settle(
    kind: str, sizes: tuple[int, ...] = (100_000, 1_000_000), page_size: int = MAX_PAGE
) -> list[Window]:
    """From a page's bytes to its commit, as the ledger grows."""
    # In a new process, so that the peak memory is this run's own.
    context = multiprocessing.get_context("spawn")
    with empty_database(kind) as location, ProcessPoolExecutor(1, context) as process:
        return process.submit(_settle, location, sizes, page_size).result()


def pull_and_settle(kind: str = "sqlite", events: int = 500_000) -> float:
    """Events a second for one whole `tollhouse ledger settle --once` against a real manager.

    That includes starting Python, attestation, TLS, acknowledgements and blocked payers.
    """
    with (
        tempfile.TemporaryDirectory() as folder,
        empty_database(kind) as location,
        closing(Manager(Path(folder))) as manager,
        Ledger(location) as ledger,
    ):
        prefill(manager, events, PAYERS, PRICE)
        url = manager.start().management_url
        ledger.register("browser", owner="owner", manager=url, issuer=manager.issuer.url)
        _fund_payers(ledger)
        token = Path(folder, "token")
        token.write_text(manager.operator_token("billing"))
        command = [sys.executable, "-m", "tollhouse", "ledger", "--db", location, "settle", url]
        command += ["--once", "--allow-simulated", f"--ca={manager.ca}", f"--token-file={token}"]
        started = time.perf_counter()
        finished = subprocess.run(command, capture_output=True, text=True)
        seconds = time.perf_counter() - started
        if finished.returncode or manager.fees():
            raise RuntimeError(f"the puller did not finish: {finished.stderr}")
        _check(ledger, events)
    return events / seconds


def _reports(ledger: Ledger) -> dict[str, Callable[[], object]]:
    payer, owner = ledger_history.BIG_PAYER, ledger_history.BIG_OWNER
    small = ledger_history.SMALL_PAYER
    year = {"since": date(2026, 1, 1), "until": date(2026, 12, 31)}
    page = ledger.statement_page
    return {
        "Balance": lambda: ledger.summary(payer),
        "Statement, oldest 100 lines": lambda: page(payer),
        "Statement, newest 100 lines": lambda: page(payer, newest_first=True),
        "Statement, from July": lambda: page(payer, since=date(2026, 7, 1)),
        "Statement, small payer": lambda: page(small, newest_first=True),
        "Statement, owner": lambda: page(owner, newest_first=True),
        "Spending, 30 days": lambda: ledger.spending(payer, since=date(2026, 12, 2)),
        "Spending, a year": lambda: ledger.spending(payer, **year),
        "Earnings, a year by month": lambda: ledger.earnings(["month"], owner=owner, **year),
        "Earnings, a year by tool and day": lambda: ledger.earnings(owner=owner, **year),
        "Earnings, the same for all owners": lambda: ledger.earnings(**year),
    }


def _milliseconds(work: Callable[[], object], repeats: int = 9) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times) * 1000


@contextmanager
def _routes(ledger: Ledger) -> Iterator[dict[str, Callable[[], object]]]:
    """`ledger serve` on loopback, in this process, with a real token and one kept connection."""
    issuer, listener = RunningIssuer(), socket.create_server(("127.0.0.1", 0))
    place = {"manager": MANAGER, "issuer": issuer.url}
    ledger.register("page", owner="page", replace=True, same_accounts=True, **place)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1/account"

    def get(subject: str, path: str = "") -> Callable[[], object]:
        headers = {"Authorization": f"Bearer {issuer.token(subject)}"}
        return lambda: http.get(url + path, headers=headers).raise_for_status()

    payer, owner = ledger_history.BIG_PAYER, ledger_history.BIG_OWNER
    year = "since=2026-01-01&until=2026-12-31"
    server = serving(ledger, listener, Settings(Rules(issuer.url), None))
    try:
        with in_background(server), httpx.Client(timeout=60) as http:
            yield {
                "HTTP: balance": get(payer),
                "HTTP: statement, newest 100 lines": get(payer, "/statement?newest_first=true"),
                "HTTP: spending, 30 days": get(payer, "/spending?since=2026-12-02"),
                "HTTP: earnings, a year by month": get(owner, f"/earnings?by=month&{year}"),
                "HTTP: earnings, a year by tool and day": get(owner, f"/earnings?{year}"),
            }
    finally:
        issuer.stop()


def time_reports(location: str) -> dict[str, float]:
    with Ledger(location, create=False) as ledger, _routes(ledger) as routes:
        return {name: _milliseconds(work) for name, work in (_reports(ledger) | routes).items()}


def reports(kind: str, fees: int) -> dict[str, float]:
    """Milliseconds for each report on a year's fees, most of them one payer's and one owner's."""
    with empty_database(kind) as location:
        ledger_history.write(location, fees)
        migration = _milliseconds(lambda: Ledger(location).close(), repeats=1)
        if kind == "postgresql":
            with raw_connection(location) as connection:
                connection.exec_driver_sql("ANALYZE")  # as autovacuum would have by now
        return time_reports(location) | {"Migration from schema 3": migration}


def front_door_peak() -> float:
    """Priced calls a second, with a worker for each core."""
    with Rig() as rig:
        manager = rig.manager(cores=CORES, workers=len(CORES))
        runs = [
            rig.wrk(Door.of(manager), "/browse", manager.approval(), paid=True) for _ in range(3)
        ]
    return max(run.rate for run in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", choices=DATABASES, help="default: both")
    parser.add_argument("--page-size", type=int, default=MAX_PAGE)
    parser.add_argument(
        "--reports", type=int, nargs="?", const=5_000_000, metavar="FEES", help="default: %(const)s"
    )
    arguments = parser.parse_args()
    kinds = [arguments.database] if arguments.database else DATABASES
    if arguments.reports:
        timed = [reports(kind, arguments.reports) for kind in kinds]
        rows = [[name, *(f"{each[name]:,.1f}" for each in timed)] for name in timed[0]]
        print_table(["Median ms", *kinds], rows)
        return
    rows, peak = [], front_door_peak()
    for kind in kinds:
        small, large = settle(kind, page_size=arguments.page_size)
        pulled = pull_and_settle(kind)
        rows.append(
            [
                kind,
                f"{small.rate:,.0f}",
                f"{large.rate:,.0f} ({large.rate / small.rate - 1:+.0%})",
                f"{small.cpu_microseconds:.1f}, {large.cpu_microseconds:.1f}",
                f"{small.peak_megabytes}, {large.peak_megabytes}",
                f"{pulled:,.0f}: {pulled / peak:.1f} times {peak:,.0f}",
            ]
        )
    sizes = ["Events/s at 100,000 fees", "At 1,000,000"]
    print_table(
        ["Database", *sizes, "CPU µs an event", "Peak MB", "Pull and settle, against peak"], rows
    )


if __name__ == "__main__":
    main()
