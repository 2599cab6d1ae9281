"""Amounts, and the one rounding rule. Credits are integers; 1,000,000 are £1."""

from tollhouse.ledger.errors import LedgerError
from tollhouse.manifest.money import MAX_CREDITS

OWNER_PERCENT = 85
# So that one manager's absurd fees cannot use up MAX_VOLUME for everybody.
MAX_NET_FEES = MAX_CREDITS
# Caps the total of all transactions, which keeps every balance and SQL sum within 64 bits.
MAX_VOLUME = 2**61
MAX_INTEGER = 2**63 - 1


def owner_share(net_fees: int) -> int:
    """Applied to an owner's lifetime total, never to one fee, so that no fraction is lost."""
    return net_fees * OWNER_PERCENT // 100


def check_credits(credits: int, *, least: int = 1, what: str = "credits") -> None:
    if type(credits) is not int or not least <= credits <= MAX_CREDITS:
        raise LedgerError(f"{what} must be a whole number from {least} to {MAX_CREDITS:,}")
