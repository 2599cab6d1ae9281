"""Reads a page of a manager's feed, so that no event in it can spoil the others. No I/O."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from operator import attrgetter
from typing import Annotated, Any

import msgspec

from tollhouse.ledger.errors import FeedError
from tollhouse.ledger.money import MAX_INTEGER
from tollhouse.ledger.names import CALL_ID, text_fault
from tollhouse.manifest.money import MAX_CREDITS
from tollhouse.wire.balances import KeyId
from tollhouse.wire.price import UNIT

_EARLIEST, _LATEST = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)
_MAX_DEPTH = 64
_NEXT_BRACKET = re.compile(r'(?:[^][{}"]++|"(?:[^"\\]++|\\.?)*+"?)*+([][{}]?)', re.DOTALL)

_Unit = Annotated[str, msgspec.Meta(pattern=rf"^{UNIT.pattern}\Z")]
_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_INTEGER)]


class Fee(msgspec.Struct, omit_defaults=True, gc=False):
    """A well-formed event. The Go runtime sends no `time`, `image_digest` or `issuer`."""

    seq: Annotated[int, msgspec.Meta(ge=1, le=MAX_INTEGER)]
    app: str
    function: str
    call_id: str
    caller_sub: str
    credits: Annotated[int, msgspec.Meta(ge=1, le=MAX_CREDITS)]
    time: Annotated[datetime, msgspec.Meta(tz=True)] | None = None
    image_digest: str = ""
    issuer: str = ""
    usage: Annotated[dict[_Unit, _Count], msgspec.Meta(max_length=32)] | None = None
    api_key: KeyId | None = None

    @property
    def seconds(self) -> int | None:
        return None if self.time is None else int(self.time.timestamp())

    @property
    def text(self) -> str:
        return _as_text(msgspec.to_builtins(self))


@dataclass(frozen=True, slots=True)
class Malformed:
    text: str
    fault: str
    seq: int | None


Event = Fee | Malformed


@dataclass(frozen=True, slots=True)
class Page:
    epoch: str
    events: Sequence[Event]
    more: bool

    def acknowledgement(self) -> dict[str, str] | None:
        """The query that drops this page from the manager; None if no event in it has a `seq`."""
        if fees := [event for event in self.events if isinstance(event, Fee)]:
            # Malformed events after this one will come again, at the head of the next page.
            last = max(fees, key=lambda fee: fee.seq)
            return {"ack": str(last.seq), "epoch": self.epoch, "ack_id": last.call_id}
        seq = max((event.seq or 0 for event in self.events), default=0)
        return {"ack": str(seq), "epoch": self.epoch} if seq else None

    def outlasts(self, acknowledgement: dict[str, str] | None) -> bool:
        """Whether events that could be acknowledged will remain after `acknowledgement`."""
        dropped = int(acknowledgement["ack"]) if acknowledgement else 0
        return any((event.seq or 0) > dropped for event in self.events)


class _SoundPage(msgspec.Struct):
    api_fees: list[Fee]
    epoch: str
    more: bool = False


_read_sound_page = msgspec.json.Decoder(_SoundPage).decode


def read_page(body: bytes) -> Page:
    page = _whole(body) or _event_by_event(body)
    if fault := text_fault(page.epoch):
        raise FeedError(f"the feed's epoch {fault}")
    return page


def _whole(body: bytes) -> Page | None:
    """The page if every event is well-formed, as nearly always. This takes a third of the time."""
    try:
        page = _read_sound_page(body)
    except (ValueError, RecursionError):
        return None
    return None if _fault(page.api_fees) else Page(page.epoch, page.api_fees, page.more)


def _event_by_event(body: bytes) -> Page:
    try:
        match _parse(body.decode(errors="surrogateescape")):
            case {"api_fees": list(documents), "epoch": str(epoch)} as page:
                return Page(epoch, list(map(_event, documents)), more=page.get("more") is True)
    except (ValueError, RecursionError) as error:
        raise FeedError(f"the feed is not readable JSON: {error}") from None
    raise FeedError("the answer is not a fee feed: it needs `api_fees` and `epoch`")


def read_event(text: str) -> Event:
    return _event(_parse(text))


def _parse(text: str) -> Any:
    # msgspec would refuse the whole page for one lone surrogate, and int() for one huge number.
    return json.loads(_shallow(text), strict=False, parse_int=_integer)


def _shallow(text: str) -> str:
    """Quotes whatever nests too deeply to parse, so that it spoils only its own event."""
    pieces, copied, depth = [], 0, 0
    for bracket in _NEXT_BRACKET.finditer(text):
        if bracket[1] in ("[", "{"):
            depth += 1
            if depth == _MAX_DEPTH:
                pieces.append(text[copied : bracket.start(1)])
                copied = bracket.start(1)
        elif bracket[1]:
            if depth == _MAX_DEPTH:
                pieces.append(json.dumps(text[copied : bracket.end()]))
                copied = bracket.end()
            depth -= 1
    return "".join(pieces) + text[copied:]


def _integer(digits: str) -> int | dict[str, str]:
    return int(digits) if len(digits) < 100 else {"digits": digits}


def _as_text(document: object) -> str:
    """ASCII, which any database stores whatever the event holds."""
    return json.dumps(document, separators=(",", ":"), sort_keys=True)


def _event(document: Any) -> Event:
    try:
        fee = msgspec.convert(document, Fee)
        fault = _fault([fee])
    except msgspec.ValidationError as error:
        fault = str(error)
    except UnicodeError:
        fault = "a field is not valid Unicode"
    if fault is None:
        return fee
    seq = document.get("seq") if isinstance(document, dict) else None
    usable = type(seq) is int and 0 < seq <= MAX_INTEGER
    return Malformed(_as_text(document), fault, seq if usable else None)


def _fault(fees: list[Fee]) -> str | None:
    """What the types cannot say. It goes field by field, since a page repeats most texts."""
    if not all(map(CALL_ID.fullmatch, map(attrgetter("call_id"), fees))):
        return "`call_id` is not 32 lower-case hex digits"
    times = [fee.time for fee in fees if fee.time is not None]
    if times and not _EARLIEST <= min(times) <= max(times) < _LATEST:
        return "`time` is out of range"
    for field in ("app", "function", "caller_sub", "image_digest", "issuer"):
        texts = set(map(attrgetter(field), fees))
        if field in ("image_digest", "issuer"):
            texts.discard("")
        if fault := next(filter(None, map(text_fault, texts)), None):
            return f"`{field}` {fault}"
    return None
