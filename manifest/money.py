"""Credits as people read them."""

from tollhouse.wire.price import price_text

CREDITS_PER_POUND = 1_000_000
MAX_CREDITS = 2**53 - 1  # the most that every JSON parser reads exactly


def pounds(credits: int) -> str:
    """Exact, with at least two decimals: 5000 is £0.005."""
    whole, fraction = divmod(abs(credits), CREDITS_PER_POUND)
    decimals = f"{fraction:06d}".rstrip("0").ljust(2, "0")
    return f"{'-' if credits < 0 else ''}£{whole:,}.{decimals}"


def in_both_units(credits: int) -> str:
    """As in "5000 credits (£0.005)"."""
    return f"{price_text(credits)} ({pounds(credits)})"
