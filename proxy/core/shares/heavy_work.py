"""Shares of the event loop, for work on a large message that cannot be done in pieces."""

from collections.abc import Callable
from typing import TypeVar

from tollhouse.proxy.core.shares.lane import Lane
from tollhouse.proxy.core.shares.usage import Owner
from tollhouse.wire.sizes import KIB

# A weight is in bytes of plain text. These stand for about 0.2 ms and 4 ms of work.
_LIGHT = 32 * KIB
_MIDDLING = 512 * KIB
STEP_WEIGHT = 64  # of each byte that may begin a value, which must then be built

Result = TypeVar("Result")


def json_weight(text: bytes, marks: bytes = b"{[,:") -> int:
    """What reading it may cost. Marks inside strings count too: telling them apart is the work."""
    if len(text) > _MIDDLING:
        return len(text)
    return len(text) + STEP_WEIGHT * (len(text) - len(text.translate(None, marks)))


class HeavyWork:
    """Middling work has a lane of its own, so that it never waits out the rests of the heaviest."""

    def __init__(self) -> None:
        self._middling = Lane()
        self._heaviest = Lane()

    async def run(self, owner: Owner, weight: int, work: Callable[[], Result]) -> Result:
        if weight <= _LIGHT:
            return work()
        lane = self._middling if weight <= _MIDDLING else self._heaviest
        async with lane.turn(owner):
            return work()
