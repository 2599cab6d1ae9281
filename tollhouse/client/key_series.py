"""The client's own idempotency keys. Each one sent releases the one before it in its series."""

from dataclasses import dataclass

from tollhouse.wire.keys import LAST_NUMBER, new_series, series_key

# Refusals that leave the key's fate open: another call may hold it, and may yet be charged.
_UNSETTLED = ("idempotency_conflict", "idempotency_mismatch", "sealed_duplicate", "internal_error")
# Those after which the app may have done the work, so that a retry gets 409, released or not.
_MAY_HAVE_RUN = ("app_failed", "app_timeout")


def is_spare(status: int, refusal: str | None) -> bool:
    """Whether the call failed, and a retry should run.

    The user is not shown such a key: once its series went on, a retry under it would get 409.
    """
    return not 200 <= status < 300 and refusal not in _UNSETTLED + _MAY_HAVE_RUN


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

    def give_back_answered(self, key: SeriesKey, refusal: str | None) -> None:
        """Only once the caller has the whole answer."""
        if key.number < LAST_NUMBER and refusal not in _UNSETTLED:
            self._stack.append((key.series, key.number + 1))
