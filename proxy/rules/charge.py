"""What a finished call costs, and what becomes of its idempotency key. All of it is decided here.

Only a 2xx is charged. Once its head is sent the caller has begun to get what they came for, so a
break is free only if it is the app's own or ours. Before that they have had nothing, and pay only
for an answer that is kept for their retry. A metered price is for as much as was passed on.
"""

from enum import Enum, auto

from tollhouse.manifest.metering.reading import Reading
from tollhouse.manifest.price import Price

# Even a caller who sends as fast as it can leaves us waiting for moments. No app gives up so soon.
UPLOAD_WAIT_SECONDS = 0.1
# An app that gives up on a reader sooner than this would fail honest callers too.
UNREAD_SECONDS = 2.0


class Stop(Enum):
    """Who ended the call."""

    NOBODY = auto()  # the answer was passed on to its end
    CALLER = auto()  # by leaving, stalling or spoiling their upload
    APP = auto()
    MANAGER = auto()


class KeyFate(Enum):
    FREED = auto()  # no work was done, so a repeat runs
    HELD = auto()  # a repeat gets 409
    REPLAYS = auto()  # a repeat gets the answer, for as long as there is room to keep it
    OWED = auto()  # the answer is never evicted, and the fee is due only once it is stored


class Outcome:
    """What happened to an approved call."""

    stop: Stop = Stop.MANAGER
    reached: bool = False  # whether the app may have seen the request
    status: int = 0  # the app's, if its head arrived
    answer_complete: bool = False  # whether the whole of the app's answer arrived
    head_sent: bool = False
    copied: bool = False  # whether a whole copy of the answer is at hand, for a repeat
    upload_wait_seconds: float = 0.0  # spent on an upload that we still waited for at the break
    unread_seconds: float = 0.0  # for which we had lately left the app unread, for a slow caller
    reading: Reading | None = None  # of what was passed on, if the price depends on the answer


def is_chargeable(status: int) -> bool:
    return 200 <= status < 300


def cost_of_answer(price: Price | None, status: int, reading: Reading | None = None) -> int:
    """What an answer says that it costs, before anyone knows how it will end."""
    if price is None or not is_chargeable(status):
        return 0
    return price.credits if reading is None else reading.fee()


def charge_for(price: Price, outcome: Outcome) -> tuple[int, KeyFate]:
    credits = cost_of_answer(price, outcome.status, outcome.reading)
    if not credits:
        failed_for_certain = outcome.answer_complete or not outcome.reached
        return 0, KeyFate.FREED if failed_for_certain else KeyFate.HELD
    finished = outcome.stop is Stop.NOBODY
    if outcome.head_sent and (finished or _is_callers_break(outcome)):
        return credits, KeyFate.REPLAYS if outcome.copied else KeyFate.HELD
    if finished and outcome.copied:
        return credits, KeyFate.OWED
    return 0, KeyFate.HELD


def _is_callers_break(outcome: Outcome) -> bool:
    held_up = (
        outcome.upload_wait_seconds >= UPLOAD_WAIT_SECONDS
        or outcome.unread_seconds >= UNREAD_SECONDS
    )
    return outcome.stop is Stop.CALLER or (outcome.stop is Stop.APP and held_up)
