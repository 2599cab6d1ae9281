"""A tool's price: its rule, the text by which it is approved, and what it comes to."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from tollhouse.manifest.money import in_both_units
from tollhouse.wire.price import Usage, metered_text, price_text

# The units that the manager counts itself.
REQUEST_BYTES, RESPONSE_BYTES, EVENTS = OWN_UNITS = "request_bytes", "response_bytes", "events"


@dataclass(frozen=True, slots=True)
class Meter:
    unit: str
    credits: int
    per: int = 1
    pointers: tuple[str, ...] = ()  # where the app reports the count; none for an own unit

    def document(self) -> dict[str, Any]:
        places = list(self.pointers)
        source = {"from": places if len(places) > 1 else places[0]} if places else {}
        return {"unit": self.unit, **source, "credits": self.credits, "per": self.per}

    def __str__(self) -> str:
        rate = "×" if self.per == 1 else f"per {self.per}"  # noqa: RUF001
        return f"{self.credits} {rate} {self.unit}"


def _derived() -> Any:
    return field(init=False, repr=False, compare=False)


@dataclass(frozen=True, slots=True)
class Price:
    credits: int  # for each call
    free_for_wallet: bool = False
    max: int | None = None  # set if, and only if, there is a meter in either list
    meters: tuple[Meter, ...] = ()
    at_least: tuple[Meter, ...] | None = None  # None: the author has not said
    failed_if: str | None = None
    most: int = _derived()  # that one call can cost
    text: str = _derived()
    rule: bytes = _derived()  # all of it, in one spelling
    depends_on_answer: bool = _derived()  # on more of it than its status
    zeros: Usage = field(init=False, repr=False, compare=False)  # for each unit; copy it
    # Each unit's rate in each list, over one denominator: the sums are exact, and rounded once.
    _weights: tuple[tuple[str, int, int], ...] = _derived()
    _denominator: int = _derived()

    def __post_init__(self) -> None:
        text, rule = price_text(self.credits), msgspec.json.encode(self.document(), order="sorted")
        if self.max:
            text = metered_text(self.max, hashlib.sha256(rule).hexdigest()[:16])
        object.__setattr__(self, "most", self.max or self.credits)
        object.__setattr__(self, "text", text)
        object.__setattr__(self, "rule", rule)
        object.__setattr__(self, "depends_on_answer", bool(self.max or self.failed_if))
        lists = self.meters, self.at_least or ()
        zeros = {meter.unit: 0 for each in lists for meter in each}
        common = math.lcm(*(meter.per for each in lists for meter in each))
        rates = [{m.unit: m.credits * common // m.per for m in each} for each in lists]
        weights = tuple((unit, rates[0].get(unit, 0), rates[1].get(unit, 0)) for unit in zeros)
        object.__setattr__(self, "zeros", zeros)
        object.__setattr__(self, "_weights", weights)
        object.__setattr__(self, "_denominator", common)

    def fee(self, usage: Mapping[str, int] | None) -> int:
        """For a call that succeeded."""
        if not (self.max and usage):
            return self.credits
        metered = least = 0
        for unit, rate, least_rate in self._weights:
            count = usage.get(unit, 0)
            metered += count * rate
            least += count * least_rate
        fee = self.credits + (metered if metered > least else least) // self._denominator
        return fee if fee < self.max else self.max

    def covers(self, other: "Price") -> bool:
        """Whether no call could cost less under this price than under the other."""
        waived = self.failed_if or (self.free_for_wallet and not other.free_for_wallet)
        return self == other or (self.credits >= other.most and not waived)

    def document(self) -> dict[str, Any]:
        """In manifest form."""
        optional = {
            "free_for": ["wallet"] if self.free_for_wallet else None,
            "max": self.max,
            "meters": [meter.document() for meter in self.meters] or None,
            "at_least": None if self.at_least is None else [m.document() for m in self.at_least],
            "failed_if": self.failed_if,
        }
        stated = {key: value for key, value in optional.items() if value is not None}
        return {"credits": self.credits, "payer": "caller", **stated}

    @property
    def limit(self) -> str:
        """As people read it."""
        return ("up to " if self.max else "") + in_both_units(self.most)

    @property
    def rates(self) -> str:
        """As people read them. A flat price has none."""
        if not self.max:
            return ""
        base = [f"{self.credits} a call"] if self.credits else []
        sums = [
            " + ".join([*base, *map(str, each)]) for each in (self.meters, self.at_least) if each
        ]
        return ", and at least ".join(sums)

    def __str__(self) -> str:
        return f"{self.limit}, at {self.rates}" if self.max else self.limit
