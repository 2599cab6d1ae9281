"""What one call's meters show."""

import re
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache

from tollhouse.manifest.metering.events import Events, Framing
from tollhouse.manifest.metering.places import TOKEN_BYTES, Place, find_in_whole, places_of
from tollhouse.manifest.money import MAX_CREDITS
from tollhouse.manifest.price import EVENTS, REQUEST_BYTES, RESPONSE_BYTES, Price
from tollhouse.wire.price import Usage

MAX_COUNT = MAX_CREDITS

_NUMBER = re.compile(rb"[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]{1,9})?")


@dataclass(frozen=True, slots=True)
class _Plan:
    units: tuple[str, ...]
    units_at: dict[str, list[str]]  # by pointer
    root: Place


@lru_cache(maxsize=1024)
def _plan_for(price: Price) -> _Plan:
    meters = *price.meters, *(price.at_least or ())
    units_at: dict[str, list[str]] = {price.failed_if: []} if price.failed_if else {}
    for meter in meters:
        for pointer in meter.pointers:
            units_at.setdefault(pointer, []).append(meter.unit)
    return _Plan(tuple({meter.unit: 0 for meter in meters}), units_at, places_of(units_at))


def query_bytes(target: str) -> int:
    """A query counts as part of the request, or a caller would put their input there."""
    return len(target.partition("?")[2])


class Reading:
    """Give it the answer by `feed` and then `finish`, or all at once by `read_whole`."""

    def __init__(self, price: Price) -> None:
        self._plan = _plan_for(price)
        self.usage: Usage = dict.fromkeys(self._plan.units, 0)
        self.failed = False
        self.finished = False
        self.framing = Framing.JSON
        self._failed_if = price.failed_if
        self._events: Events | None = None

    def add_request_bytes(self, count: int) -> None:
        if REQUEST_BYTES in self.usage and not self.finished:
            self.usage[REQUEST_BYTES] += count

    def feed(self, piece: bytes) -> None:
        if RESPONSE_BYTES in self.usage:
            self.usage[RESPONSE_BYTES] += len(piece)
        if self._events is None:
            if not (self._plan.units_at or EVENTS in self.usage):
                return
            self._events = Events(self.framing, self._plan.root, self._note)
        self._events.feed(piece)

    def finish(self) -> None:
        if events := self._events:
            events.finish()
            self._events = None
            if EVENTS in self.usage:
                self.usage[EVENTS] = events.count
        self.finished = True

    def read_document(self, body: bytes) -> bool:
        """The quick way for a whole answer. If it is not one JSON document, nothing is read."""
        fits = self.framing is Framing.JSON and not self.finished
        if fits and find_in_whole(body, self._plan.root, self._note):
            for unit, count in (RESPONSE_BYTES, len(body)), (EVENTS, 1):
                if unit in self.usage:
                    self.usage[unit] = count
            self.finished = True
        return self.finished

    def read_whole(self, body: bytes) -> None:
        if not self.read_document(body):
            self.feed(body)
            self.finish()

    def _note(self, pointer: str, value: bytes) -> None:
        if pointer == self._failed_if and value != b"null" and value != b"false":
            self.failed = True
        for unit in self._plan.units_at[pointer]:
            self.usage[unit] = max(self.usage[unit], _count(value))


def _count(value: bytes) -> int:
    if len(value) > TOKEN_BYTES:
        return 0
    if value.isdigit():
        return min(int(value), MAX_COUNT)
    number = Decimal(value.decode()) if _NUMBER.fullmatch(value) else Decimal(0)
    return int(min(number, Decimal(MAX_COUNT))) if number == number.to_integral_value() else 0
