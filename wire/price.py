"""A price's text: what a 402 asks, an approval must equal and a paid answer states."""

from functools import lru_cache


@lru_cache(maxsize=1024)
def price_text(credits: int) -> str:
    return f"{credits} credits"


def credits_in(text: str) -> int:
    """Of a price's text. Any other text names 0."""
    number = text.partition(" ")[0]
    return int(number) if number.isascii() and number.isdecimal() and len(number) <= 20 else 0
