"""The client's own idempotency keys. Each one sent releases the one before it in its series."""

from dataclasses import dataclass

from tollhouse.wire.keys import LAST_NUMBER, new_series, series_key


@dataclass(frozen=True, slots=True)
class SeriesKey:
    series: str
    number: int
    text: str


class IdleSeries:
    """The series whose last key needs no retry. One that a call never gives back is abandoned.

    Only the client's event loop uses this, whichever threads call the client.
    """

    def __init__(self) -> None:
        self._stack: list[tuple[str, int]] = []  # each with its next number

    def take(self) -> SeriesKey:
        series, number = self._stack.pop() if self._stack else (new_series(), 0)
        return SeriesKey(series, number, series_key(series, number))

    def give_back_unsent(self, key: SeriesKey) -> None:
        self._stack.append((key.series, key.number))

    def give_back_answered(self, key: SeriesKey) -> None:
        """Only once the caller has the whole of a charged 2xx answer."""
        if key.number < LAST_NUMBER:
            self._stack.append((key.series, key.number + 1))
