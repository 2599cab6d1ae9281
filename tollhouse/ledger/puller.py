"""Pulls each manager's fees into the ledger: pull, commit, acknowledge, send balances.

Nothing is remembered about what to acknowledge. After any failure the next pull starts from the
oldest unacknowledged fee, and the ledger recognises those that it already has.
"""

import logging
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from dataclasses import dataclass

from tollhouse.ledger.errors import FeedError, LedgerError
from tollhouse.ledger.events import Page
from tollhouse.ledger.feed import MAX_PAGE, Connect, Feed
from tollhouse.ledger.informer import Informer
from tollhouse.ledger.ledger import Ledger, Settled
from tollhouse.ledger.metrics import Metrics
from tollhouse.ledger.names import manager_origin

log = logging.getLogger(__name__)

INTERVAL = 1.0
MAX_BACKOFF = 60.0
PROGRESS_SECONDS = 2.0
# Stopping at any point is safe, so we do not wait long for a manager that is not answering.
STOP_SECONDS = 5.0
# The Go runtime refuses priced calls at 4096 waiting fees, so a busy feed gets no pause.
BUSY_PULL = 1000


@dataclass
class Pulled:
    """Totals for one manager since the puller was made."""

    manager: str
    settled: int = 0
    credits: int = 0
    duplicates: int = 0
    parked: int = 0
    missing: int = 0
    blocked: int = 0
    error: str | None = None  # why the last pull failed


def backoff(failures: int, interval: float) -> float:
    """Doubles up to a minute, spread so that a fleet of pullers does not return in step."""
    return min(interval * 2.0 ** min(failures, 20), MAX_BACKOFF) * random.uniform(0.5, 1)


class Puller:
    """`connect(url)` gives a `tollhouse.Client` whose token has the billing role."""

    def __init__(
        self,
        ledger: Ledger,
        managers: Iterable[str],
        connect: Connect,
        *,
        page_size: int = MAX_PAGE,
    ) -> None:
        self.metrics = Metrics()
        self._sources = [
            _Source(ledger, Feed(url, connect, page_size), self.metrics)
            for url in dict.fromkeys(map(manager_origin, managers))
        ]
        self.results = [source.totals for source in self._sources]

    def once(self) -> list[Pulled]:
        """Settles what is waiting. A manager that failed has an `error`, and spoils no other."""
        stop = threading.Event()
        self._side_by_side(lambda source: source.attempt(lambda: source.drain(stop)), stop)
        if len(self._sources) > 1:
            # Fees from a slow manager may have emptied the account of a quick one's caller.
            self._side_by_side(lambda source: source.inform_again(), threading.Event())
        return self.results

    def run(self, stop: threading.Event, interval: float = INTERVAL) -> None:
        """Settles until `stop` is set."""
        self._side_by_side(lambda source: source.follow(stop, interval), stop)

    def _side_by_side(self, work: Callable[["_Source"], object], stop: threading.Event) -> None:
        def run(source: _Source, done: Future[None]) -> None:
            try:
                with source.feed:
                    work(source)
            except BaseException as error:
                done.set_exception(error)
            else:
                done.set_result(None)

        futures: list[Future[None]] = [Future() for _ in self._sources]
        try:
            for arguments in zip(self._sources, futures, strict=True):
                # Unlike an executor's threads, these cannot hold up the process's exit.
                threading.Thread(target=run, args=arguments, daemon=True).start()
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()
        finally:
            stop.set()
            wait(futures, STOP_SECONDS)


class _Source:
    """One manager, on a thread of its own."""

    def __init__(self, ledger: Ledger, feed: Feed, metrics: Metrics) -> None:
        self.feed = feed
        self.totals = Pulled(feed.manager)
        self._ledger = ledger
        self._manager = feed.manager
        self._metrics = metrics
        self._informer = Informer(ledger, feed, self._settle)
        metrics.watch(feed.manager)

    def follow(self, stop: threading.Event, interval: float) -> None:
        failures = 0
        while not stop.is_set():
            before = self.totals.settled
            if self.attempt(lambda: self.drain(stop)):
                if failures:
                    log.info("%s: answering again", self._manager)
                failures = 0
                pause = 0.0 if self.totals.settled - before >= BUSY_PULL else interval
            else:
                failures += 1
                pause = backoff(failures, interval)
                log.warning("%s: %s; next try in %.1f s", self._manager, self.totals.error, pause)
            stop.wait(pause)

    def attempt(self, work: Callable[[], None]) -> bool:
        try:
            work()
        except LedgerError as error:
            self.totals.error = str(error)
            self._metrics.failures.labels(self._manager).inc()
            self._metrics.up.labels(self._manager).set(0)
            return False
        self.totals.error = None
        return True

    def inform_again(self) -> None:
        if self.totals.error is None:
            self.attempt(self._inform)

    def drain(self, stop: threading.Event) -> None:
        progress = _Progress(self._manager)
        page, sent = self.feed.pull(), None
        while True:
            self._settle(page)
            progress.add(page)
            acknowledgement = page.acknowledgement()
            last = stop.is_set() or not (page.more or page.outlasts(acknowledgement))
            stuck = acknowledgement in (None, sent)
            if not stuck:
                # The answer to an acknowledgement is the next page.
                page = self.feed.pull(acknowledgement, limit=1 if last else None)
            try:
                self._inform()
            except FeedError:
                # The fees go on flowing, and the balances are sent again after the next page.
                if last:
                    raise
            if stuck and not last:
                raise FeedError("the feed does not advance: its oldest page cannot be acknowledged")
            self._metrics.behind.labels(self._manager).set(not last)
            self._metrics.up.labels(self._manager).set(1)
            self._metrics.last_success.labels(self._manager).set_to_current_time()
            if last:
                return
            sent = acknowledgement

    def _settle(self, page: Page) -> None:
        started = time.monotonic()
        settled = self._ledger.settle(self._manager, page)
        if page.events:
            self._metrics.page_seconds.observe(time.monotonic() - started)
        self._metrics.count(self._manager, settled)
        self._metrics.parked.set(self._ledger.parked_count())
        self._report(settled)

    def _report(self, settled: Settled) -> None:
        totals = self.totals
        totals.settled += settled.settled
        totals.credits += settled.credits
        totals.duplicates += settled.duplicates
        totals.parked += len(settled.parked)
        for incident in settled.incidents:
            totals.missing += incident.missing
            log.warning("%s: %s: %s", self._manager, incident.kind, incident.detail)
        examples = {each.reason: each.detail for each in settled.parked}
        for reason, count in Counter(each.reason for each in settled.parked).items():
            log.warning("%s: parked %d as %s: %s", self._manager, count, reason, examples[reason])

    def _inform(self) -> None:
        if (blocked := self._informer.inform()) is not None:
            self.totals.blocked = blocked
            self._metrics.blocked.labels(self._manager).set(blocked)


class _Progress:
    """Speaks up on a backlog of more than one page."""

    def __init__(self, manager: str) -> None:
        self._manager = manager
        self._started = time.monotonic()
        self._shown: float | None = None
        self._events = 0

    def add(self, page: Page) -> None:
        self._events += len(page.events)
        now = time.monotonic()
        if page.more and (self._shown is None or now - self._shown >= PROGRESS_SECONDS):
            self._shown = now
            state = "more to come"
        elif not page.more and self._shown is not None:
            state = "caught up"
        else:
            return
        rate = self._events / (now - self._started)
        log.info("%s", f"{self._manager}: {self._events:,} events at {rate:,.0f} a second, {state}")
