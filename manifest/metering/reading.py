"""What one call's meters show."""

from tollhouse.manifest.metering.events import Events, Framing
from tollhouse.manifest.metering.gauges import Gauges
from tollhouse.manifest.price import EVENTS, REQUEST_BYTES, RESPONSE_BYTES, Price

_JSON = Framing.JSON


def query_bytes(target: str) -> int:
    """A query counts as part of the request, or a caller would put their input there."""
    return len(target.partition("?")[2])


class Reading(Gauges):
    """Give it the answer by `feed` and then `finish`, unless `read_if_document` takes it."""

    __slots__ = ("_events", "_fee", "_price", "finished", "framing")

    def __init__(self, price: Price) -> None:
        Gauges.__init__(self, price)
        self.framing = _JSON  # which may be set until the answer begins
        self.finished = False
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
