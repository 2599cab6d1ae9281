"""Which earlier call a request repeats. No I/O.

The SDKs send no idempotency key, and a retry differs from a deliberate second request only in the
count of retries that most of them send. Identical requests are interchangeable, so it is enough
that each retry takes the place of one of them.

| The request says      | It takes the place of                                  |
|-----------------------|--------------------------------------------------------|
| It is a first attempt | None                                                   |
| It is a retry         | A LOST call, else a FAILED one, else the latest SERVED |
| Nothing               | A LOST call with the same headers                      |

A header may say whose request it is, so of several calls a retry takes the one whose headers are
most like its own.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Generic, NamedTuple, TypeVar

from tollhouse.client.sdks.requests import SdkRequest

# From the end of an attempt. SDKs pause for up to 8 s, or for as long as Retry-After says.
REMEMBER_SECONDS = 300

Call = TypeVar("Call")


class Fate(Enum):
    LOST = auto()  # it may be paid for, and the SDK has not had the answer
    FAILED = auto()  # it cost nothing, so its retry is a new call
    SERVED = auto()  # it is being answered, or was; only the SDK knows whether that arrived


class _Place(NamedTuple):
    fate: Fate
    head_hash: bytes
    body_hash: bytes


class _Attempt(NamedTuple):
    retries: int
    traits: frozenset[int]


class History(Generic[Call]):
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._calls: dict[_Place, dict[Call, _Attempt]] = {}  # each with its latest
        self._places: dict[Call, _Place] = {}
        self._expiries: OrderedDict[Call, float] = OrderedDict()
        self._lost_heads: Counter[bytes] = Counter()

    def __len__(self) -> int:
        return len(self._places)

    def begin(self, call: Call, request: SdkRequest) -> None:
        self.forget(call)
        self._file(call, request, Fate.SERVED)

    def end(self, call: Call, request: SdkRequest, fate: Fate) -> None:
        self.forget(call)
        self._file(call, request, fate)
        self._expiries[call] = self._clock() + REMEMBER_SECONDS

    def forget(self, call: Call) -> None:
        self._expiries.pop(call, None)
        if place := self._places.pop(call, None):
            del self._calls[place][call]
            if not self._calls[place]:
                del self._calls[place]
            if place.fate is Fate.LOST and place.body_hash:
                self._lost_heads[place.head_hash] -= 1
                if not self._lost_heads[place.head_hash]:
                    del self._lost_heads[place.head_hash]

    def may_be_retry(self, request: SdkRequest) -> bool:
        """As far as its head tells."""
        now = self._clock()
        while self._expiries and next(iter(self._expiries.values())) < now:
            self.forget(next(iter(self._expiries)))
        if request.retries is None:
            return request.head_hash in self._lost_heads
        return request.retries > 0

    def repeated_by(self, request: SdkRequest) -> Call | None:
        """None if the request is to be a new call."""
        if not (self.may_be_retry(request) and request.body_hash):
            return None
        if request.retries is None:
            lost = self._calls.get(_Place(Fate.LOST, request.head_hash, request.body_hash), {})
            return next((c for c in reversed(lost) if lost[c].traits == request.traits), None)
        closest: tuple[int, Call] | None = None
        for call, attempt in self._candidates(request, request.retries - 1):
            distance = len(attempt.traits ^ request.traits)
            if closest is None or distance < closest[0]:
                closest = distance, call
            if not distance:
                break
        if closest is None:
            return None
        if self._places[call := closest[1]].fate is Fate.FAILED:
            self.forget(call)
            return None
        return call

    def _candidates(self, request: SdkRequest, previous: int) -> Iterator[tuple[Call, _Attempt]]:
        """The likeliest first."""
        for fate, counts in (
            (Fate.LOST, range(previous, previous + 1)),
            (Fate.FAILED, range(previous, previous + 1)),
            # An attempt in between may never have reached us.
            (Fate.LOST, None),
            (Fate.FAILED, range(previous)),
            (Fate.SERVED, None),
        ):
            for body_hash in (request.body_hash, b""):  # an unfinished upload has none
                calls = self._calls.get(_Place(fate, request.head_hash, body_hash), {})
                for call, attempt in reversed(calls.items()):
                    if counts is None or attempt.retries in counts:
                        yield call, attempt

    def _file(self, call: Call, request: SdkRequest, fate: Fate) -> None:
        place = self._places[call] = _Place(fate, request.head_hash, request.body_hash)
        self._calls.setdefault(place, {})[call] = _Attempt(request.retries or 0, request.traits)
        if fate is Fate.LOST and request.body_hash:
            self._lost_heads[request.head_hash] += 1
