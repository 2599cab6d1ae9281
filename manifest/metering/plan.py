"""Where a price looks in a JSON document, worked out once for each price."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter
from typing import Annotated, Any

import msgspec

from tollhouse.manifest.fields import Fields
from tollhouse.manifest.metering.scanner import Place, places_of
from tollhouse.manifest.money import MAX_CREDITS
from tollhouse.manifest.pointers import steps
from tollhouse.manifest.price import Price
from tollhouse.manifest.rules import read_price
from tollhouse.wire.price import usage_text

MAX_COUNT = MAX_CREDITS

_MOST_CLASSES = 8
_INDEX = re.compile("[0-9]")
_PLAIN_COUNT: Any = Annotated[int, msgspec.Meta(ge=0, le=MAX_COUNT)] | None


@dataclass(frozen=True, slots=True)
class Plan:
    text: bytes  # of the usage, to be filled in
    units_at: dict[str, list[str]]  # by pointer
    failed_if: str | None
    root: Place
    decode: Callable[[bytes], object]  # refuses a document in which anything is unusual
    nothing: object  # what that gives for most events
    counts: list[tuple[str, Callable[[object], int | None]]]  # each unit, from what it gives


@lru_cache(maxsize=256)
def plan_for(rule: bytes) -> Plan:
    """By a price's `rule`, which is quicker to look up than the price."""
    price = read_price(Fields(msgspec.json.decode(rule)), []) or Price(0)
    units_at: dict[str, list[str]] = {price.failed_if: []} if price.failed_if else {}
    counts = []
    for meter in price.meters:
        for pointer in meter.pointers:
            units_at.setdefault(pointer, []).append(meter.unit)
            counts.append((meter.unit, attrgetter(".".join(map(_field_name, steps(pointer))))))
    root = places_of(units_at)
    # Each object on the way takes a class, and an owner must not fill our memory with those.
    objects = {pointer[:at] for pointer in units_at for at, c in enumerate(pointer) if c == "/"}
    decode: Callable[[bytes], object] = never_plain
    nothing = None
    if len(objects) <= _MOST_CLASSES:
        document = _struct_for(root, price.failed_if)
        decode, nothing = msgspec.json.Decoder(document).decode, document()
    text = usage_text(dict.fromkeys(price.zeros, "%d")).encode()
    return Plan(text, units_at, price.failed_if, root, decode, nothing, [*counts])


def never_plain(_text: bytes, /) -> object:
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
