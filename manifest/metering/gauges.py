"""What a price looks for in a JSON document, and what has been found so far."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import lru_cache
from operator import attrgetter
from typing import Annotated, Any

import msgspec

from tollhouse.manifest.metering.scanner import TOKEN_BYTES, Place, Scanner, places_of
from tollhouse.manifest.money import MAX_CREDITS
from tollhouse.manifest.pointers import steps
from tollhouse.manifest.price import Price
from tollhouse.wire.price import Usage, usage_text

MAX_COUNT = MAX_CREDITS

_MOST_CLASSES = 8
_NUMBER = re.compile(rb"[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]{1,9})?")
_INDEX = re.compile("[0-9]")
_PLAIN_COUNT: Any = Annotated[int, msgspec.Meta(ge=0, le=MAX_COUNT)] | None


@dataclass(frozen=True, slots=True)
class _Plan:
    zeros: Usage
    text: bytes  # of the usage, to be filled in
    units_at: dict[str, list[str]]  # by pointer
    failed_if: str | None
    root: Place
    decode: Callable[[bytes], object]  # refuses a document in which anything is unusual
    nothing: object  # what that gives for most events
    counts: list[tuple[str, Callable[[object], int | None]]]  # each unit, from what it gives


class Gauges:
    __slots__ = ("failed", "plan", "usage")

    def __init__(self, price: Price) -> None:
        self.plan = plan = _plan_for(price)
        self.usage = plan.zeros.copy()
        self.failed = False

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
        self.plan = replace(self.plan, decode=_never)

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


@lru_cache(maxsize=256)
def _plan_for(price: Price) -> _Plan:
    units_at: dict[str, list[str]] = {price.failed_if: []} if price.failed_if else {}
    counts = []
    for meter in price.meters:
        for pointer in meter.pointers:
            units_at.setdefault(pointer, []).append(meter.unit)
            counts.append((meter.unit, attrgetter(".".join(map(_field_name, steps(pointer))))))
    root = places_of(units_at)
    # Each object on the way takes a class, and an owner must not fill our memory with those.
    objects = {pointer[:at] for pointer in units_at for at, c in enumerate(pointer) if c == "/"}
    decode: Callable[[bytes], object] = _never
    nothing = None
    if len(objects) <= _MOST_CLASSES:
        document = _struct_for(root, price.failed_if)
        decode, nothing = msgspec.json.Decoder(document).decode, document()
    text = usage_text(dict.fromkeys(price.units, "%d")).encode()
    zeros = dict.fromkeys(price.units, 0)
    return _Plan(zeros, text, units_at, price.failed_if, root, decode, nothing, [*counts])


def _never(_text: bytes, /) -> object:
    raise ValueError("this price has no quick way")


def _field_name(key: str) -> str:
    return f"_{key.encode().hex()}"


def _struct_for(place: Place, failed_if: str | None) -> type[msgspec.Struct]:
    """Decoding to it builds nothing for any other member."""

    def type_of(inner: Place | None) -> Any:
        if inner is None:
            return msgspec.Raw
        if not inner.pointer:
            return _struct_for(inner, failed_if) | None
        return None if inner.pointer == failed_if or inner.inside else _PLAIN_COUNT

    keys: Iterable[str] = place.inside
    if is_array := bool(keys) and all(map(_INDEX.fullmatch, keys)):
        keys = list(map(str, range(int(max(keys)) + 1)))
    fields = [(_field_name(key), type_of(place.inside.get(key)), None) for key in keys]
    names = {_field_name(key): key for key in keys}
    return msgspec.defstruct("Members", fields, rename=names, array_like=is_array, gc=False)
