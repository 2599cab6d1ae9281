"""The texts of a price and of usage: what a 402 asks, an approval equals and an answer states."""

import re
from collections.abc import Mapping

UNIT = re.compile(r"[a-z][a-z0-9_]{0,31}")

Usage = dict[str, int]  # counts, by unit

_COUNT = re.compile(rf"({UNIT.pattern})=([0-9]{{1,20}})")


def price_text(credits: int) -> str:
    return f"{credits} credits"


def metered_text(most: int, rates: str) -> str:
    return f"up to {price_text(most)}, rates {rates}"


def credits_in(text: str) -> int:
    """Of a flat price's text. Any other text names 0."""
    number = text.partition(" ")[0]
    return int(number) if number.isascii() and number.isdecimal() and len(number) <= 20 else 0


def usage_text(usage: Mapping[str, object]) -> str:
    return ", ".join([f"{unit}={count}" for unit, count in usage.items()])


def usage_in(text: str) -> Usage:
    return {unit: int(count) for unit, count in _COUNT.findall(text)}
