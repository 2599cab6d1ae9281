"""What one call's meters show."""

import re
from dataclasses import replace
from decimal import Decimal

from tollhouse.manifest.metering.events import Events, Framing
from tollhouse.manifest.metering.plan import MAX_COUNT, never_plain, plan_for
from tollhouse.manifest.metering.scanner import TOKEN_BYTES, Scanner
from tollhouse.manifest.price import EVENTS, REQUEST_BYTES, RESPONSE_BYTES, Price

_JSON = Framing.JSON
_NUMBER = re.compile(rb"[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]{1,9})?")


def query_bytes(target: str) -> int:
    """A query counts as part of the request, or a caller would put their input there."""
    return len(target.partition("?")[2])


class Reading:
    """Give it the answer by `feed` and then `finish`, unless `read_if_document` takes it."""

    __slots__ = ("_events", "_fee", "_price", "failed", "finished", "framing", "plan", "usage")

    def __init__(self, price: Price) -> None:
        self.plan = plan_for(price.rule)
        self.usage = price.zeros.copy()
        self.framing = _JSON  # which may be set until the answer begins
        self.failed = self.finished = False
        self._price = price
        self._events: Events | None = None
        self._fee: int | None = None

    def fee(self) -> int:
        """What the price makes of the counts. Nothing more is read after this."""
        if self._fee is None:
            if not self.finished:
                self.finish()
            self._fee = 0 if self.failed else self._price.fee(self.usage)
        return self._fee

    def add_request_bytes(self, count: int) -> None:
        if REQUEST_BYTES in self.usage and not self.finished:
            self.usage[REQUEST_BYTES] += count

    def feed(self, piece: bytes, only_if_plain: bool = False) -> bool:
        """Whether it was read."""
        events = self._events
        if events is None and (self.plan.units_at or EVENTS in self.usage):
            events = self._events = Events(self.framing, self)
        if events and not events.feed_if_plain(piece):
            if only_if_plain:
                return False
            events.feed(piece)
        if RESPONSE_BYTES in self.usage:
            self.usage[RESPONSE_BYTES] += len(piece)
        return True

    def finish(self) -> None:
        if events := self._events:
            events.finish()
            self._events = None
            if EVENTS in self.usage:
                self.usage[EVENTS] = events.count
        self.finished = True

    def read_if_document(self, body: bytes) -> bool:
        """The quick way, for a whole answer that is one plain document."""
        if not self.finished and self.framing is _JSON and self.read_if_plain(body):
            usage = self.usage
            if EVENTS in usage:
                usage[EVENTS] = 1
            if RESPONSE_BYTES in usage:
                usage[RESPONSE_BYTES] = len(body)
            self.finished = True
        return self.finished

    def read_if_plain(self, text: bytes) -> bool:
        """The quick way, for a document with no failure and only ordinary counts."""
        plan, usage = self.plan, self.usage
        try:
            found = plan.decode(text)
        except (ValueError, RecursionError):
            return False
        if found != plan.nothing:
            for unit, count_in in plan.counts:
                try:
                    count = count_in(found)
                except AttributeError:  # something on the way is absent
                    continue
                if count and count > usage[unit]:
                    usage[unit] = count
        return True

    def scan_everything(self) -> None:
        self.plan = replace(self.plan, decode=never_plain)

    def scanner(self) -> Scanner:
        """For any other."""
        return Scanner(self.plan.root, self._note)

    def _note(self, pointer: str, value: bytes) -> None:
        if pointer == self.plan.failed_if and value != b"null" and value != b"false":
            self.failed = True
        for unit in self.plan.units_at[pointer]:
            self.usage[unit] = max(self.usage[unit], _count(value))


def _count(value: bytes) -> int:
    is_number = len(value) <= TOKEN_BYTES and _NUMBER.fullmatch(value)
    number = Decimal(value.decode() if is_number else 0)
    return int(min(number, Decimal(MAX_COUNT))) if number == number.to_integral_value() else 0
