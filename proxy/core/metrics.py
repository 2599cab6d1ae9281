"""Workers count in plain dictionaries; the hub adds them up for prometheus-client."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from itertools import accumulate
from operator import attrgetter
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from tollhouse.proxy.core.logs import RequestRecord

_METHODS = frozenset(("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"))
_BUCKETS_MS = (1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 10_000, 60_000, 900_000)
_STATUS_NUMBERS = {"running": 1, "healthy": 2, "unhealthy": 3}
_kind = attrgetter("method", "route", "status", "code", "app")
_bucket = partial(bisect_left, [*map(float, _BUCKETS_MS)])


def _zeros() -> dict[Any, Any]:
    return defaultdict(int)


@dataclass(slots=True)
class Tally:
    """Every key comes from a fixed set or from what is loaded, so the series stay bounded."""

    requests: dict[tuple[str, str, int], int] = field(default_factory=_zeros)
    refusals: dict[str, int] = field(default_factory=_zeros)
    latency: dict[tuple[str, int], int] = field(default_factory=_zeros)
    latency_ms: dict[str, float] = field(default_factory=_zeros)
    abandoned: dict[str, int] = field(default_factory=_zeros)
    public: dict[tuple[str, str], int] = field(default_factory=_zeros)
    credentials_seen: dict[str, int] = field(default_factory=_zeros)
    shares: dict[tuple[str, str], int] = field(default_factory=_zeros)
    connections_refused: dict[str, int] = field(default_factory=_zeros)

    def count(self, records: list[RequestRecord]) -> None:
        milliseconds: defaultdict[tuple[str, str, int, str, str], list[float]] = defaultdict(list)
        for record in records:
            milliseconds[_kind(record)].append(record.ms)
        for (method, route, status, code, app), times in milliseconds.items():
            self.requests[method if method in _METHODS else "OTHER", route, status] += len(times)
            if code:
                self.refusals[code] += len(times)
            if app:
                for bucket, count in Counter(map(_bucket, times)).items():
                    self.latency[app, bucket] += count
                self.latency_ms[app] += sum(times)
                if not status:
                    self.abandoned[app] += len(times)

    def move_to(self, total: "Tally") -> "Tally":
        for each in fields(self):
            mine, theirs = getattr(self, each.name), getattr(total, each.name)
            for key, value in mine.items():
                theirs[key] += value
            mine.clear()
        return total


@dataclass(frozen=True, slots=True)
class Readings:
    tally: Tally
    statuses: list[dict[str, Any]]
    credits_charged: Counter[str]
    backlog: Counter[str]
    oldest_fee_seconds: float
    store_writable: bool
    prepaid: bool
    connections: int
    workers: int


class _Exposition(Collector):
    def __init__(self, readings: Readings) -> None:
        self._readings = readings

    def collect(self) -> Iterable[Metric]:
        now, tally = self._readings, self._readings.tally
        statuses = {
            (entry["name"], entry["image"]): _STATUS_NUMBERS.get(entry["status"], 0)
            for entry in now.statuses
        }
        backlog = {entry["name"]: 0 for entry in now.statuses} | now.backlog
        gauges: list[tuple[str, str, str, Mapping[Any, float]]] = [
            ("enclave_os_containers_loaded", "Apps loaded.", "", {(): len(statuses)}),
            (
                "enclave_os_container_status",
                "1 running, 2 healthy, 3 unhealthy, else 0.",
                "name image",
                statuses,
            ),
            ("tollhouse_fee_backlog", "Unacknowledged fees.", "app", backlog),
            (
                "tollhouse_oldest_fee_age_seconds",
                "Age of the oldest unacknowledged fee, or 0.",
                "",
                {(): now.oldest_fee_seconds},
            ),
            ("tollhouse_fee_store_writable", "1 or 0.", "", {(): now.store_writable}),
            ("tollhouse_prepaid", "1 if priced calls need credit.", "", {(): now.prepaid}),
            ("tollhouse_connections", "Open connections from callers.", "", {(): now.connections}),
            ("tollhouse_workers", "Workers that are serving.", "", {(): now.workers}),
        ]
        counters: list[tuple[str, str, str, Mapping[Any, float]]] = [
            ("enclave_os_api_requests", "Requests.", "method path status", tally.requests),
            (
                "enclave_os_api_fee_refusals",
                "Calls refused by a full or unwritable fee store.",
                "",
                {(): tally.refusals.get("billing_backlog", 0)},
            ),
            (
                "enclave_os_public_requests",
                "Requests to public routes.",
                "host outcome",
                tally.public,
            ),
            (
                "enclave_os_public_credentials_seen",
                "Requests to public routes that carried credentials in the clear.",
                "host",
                tally.credentials_seen,
            ),
            ("tollhouse_credits_charged", "Credits in stored fees.", "app", now.credits_charged),
            ("tollhouse_refusals", "Requests that we answered ourselves.", "code", tally.refusals),
            (
                "tollhouse_abandoned_calls",
                "Calls whose caller left before any answer.",
                "app",
                tally.abandoned,
            ),
            (
                "tollhouse_share_full",
                "Refusals and cuts by a full share.",
                "share action",
                tally.shares,
            ),
            (
                "tollhouse_connections_refused",
                "Connections closed at once.",
                "reason",
                tally.connections_refused,
            ),
        ]
        for kind, families in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, description, labels, values in families:
                family = kind(name, description, labels=labels.split())
                for key, value in values.items():
                    family.add_metric([*map(str, key if isinstance(key, tuple) else [key])], value)
                yield family
        yield _latency(tally)


def _latency(tally: Tally) -> Metric:
    family = HistogramMetricFamily(
        "tollhouse_request_duration_seconds", "From head to last byte.", labels=["app"]
    )
    bounds = [*(str(ms / 1000) for ms in _BUCKETS_MS), "+Inf"]
    for app, total_ms in tally.latency_ms.items():
        counts = accumulate(tally.latency.get((app, index), 0) for index in range(len(bounds)))
        family.add_metric([app], list(zip(bounds, counts, strict=True)), total_ms / 1000)
    return family


def expose(readings: Readings) -> bytes:
    registry = CollectorRegistry(auto_describe=False)
    registry.register(_Exposition(readings))
    return generate_latest(registry)
