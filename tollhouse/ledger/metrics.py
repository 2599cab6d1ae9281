"""The puller's Prometheus metrics. Labels are the operator's URLs and fixed words, never users'."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from tollhouse.ledger.continuity import GAP, NEW_EPOCH, RESTORED
from tollhouse.ledger.ledger import Settled


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._events = self._counter("events", "Events pulled", "outcome")
        self._credits = self._counter("credits", "Credits charged to payers")
        self._incidents = self._counter("incidents", "Breaks in a feed", "kind")
        self._missing = self._counter("missing_events", "Events that a gap skipped")
        self.failures = self._counter("failures", "Pulls that failed")
        self.up = self._gauge("up", "Whether the last pull succeeded", "manager")
        self.last_success = self._gauge(
            "last_success_timestamp_seconds", "When a pull last succeeded", "manager"
        )
        self.behind = self._gauge("behind", "Whether the manager has more pages", "manager")
        self.blocked = self._gauge("blocked_payers", "Payers that it refuses", "manager")
        self.parked = self._gauge("parked_events", "Events that await attention")
        self.page_seconds = Histogram(
            "tollhouse_ledger_page_seconds", "Time to commit a page", registry=self.registry
        )

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(
            f"tollhouse_ledger_{name}", text, ["manager", *labels], registry=self.registry
        )

    def _gauge(self, name: str, text: str, *labels: str) -> Gauge:
        return Gauge(f"tollhouse_ledger_{name}", text, labels, registry=self.registry)

    def watch(self, manager: str) -> None:
        """Starts series at zero, so that an alert on increase() sees the first failure."""
        self.count(manager, Settled(0, 0, 0, [], []))
        for series in (self.failures, self._missing, self.up):
            series.labels(manager)
        for kind in (GAP, NEW_EPOCH, RESTORED):
            self._incidents.labels(manager, kind)

    def count(self, manager: str, page: Settled) -> None:
        self._events.labels(manager, "settled").inc(page.settled)
        self._events.labels(manager, "duplicate").inc(page.duplicates)
        self._events.labels(manager, "parked").inc(len(page.parked))
        self._credits.labels(manager).inc(page.credits)
        for incident in page.incidents:
            self._incidents.labels(manager, incident.kind).inc()
            self._missing.labels(manager).inc(incident.missing)
