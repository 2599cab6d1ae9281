"""What can go wrong with a call. Each error says whether the call may have been charged."""

import os

from OpenSSL import SSL

from tollhouse.attestation.errors import TollhouseError
from tollhouse.manifest.price import Price

CLOSED_EARLY = "the connection was closed early"


class BadRequest(TollhouseError, ValueError):
    """The arguments make no valid request. Nothing was sent."""


class ConnectionFailed(TollhouseError):
    """No attested connection could carry the request. The app did not get it."""


class ConsentRefused(TollhouseError):
    """The caller's own policy would not pay `price` credits. Nothing was charged."""

    def __init__(
        self, message: str, price: int, rule: Price | None = None, over_budget: bool = False
    ) -> None:
        super().__init__(message)
        self.price = price  # of a metered price, its maximum
        self.rule = rule or Price(price)
        self.over_budget = over_budget


class OutcomeUnknown(TollhouseError):
    """The request was sent, but no whole answer came. A priced call may have been charged.

    Send the same request with this `idempotency_key` to get the answer without a second charge,
    or pass the key to `charge_for` to learn whether there was a fee.
    """

    def __init__(self, reason: str, idempotency_key: str | None) -> None:
        super().__init__(reason)
        self.idempotency_key = idempotency_key


def describe(error: BaseException) -> str:
    """A failure of the network or of TLS, in a few words."""
    if isinstance(error, TimeoutError):
        return "timed out"
    if isinstance(error, SSL.SysCallError | SSL.ZeroReturnError):
        return CLOSED_EARLY
    if isinstance(error, SSL.Error) and error.args and error.args[0]:
        return str(error.args[0][0][-1])
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return getattr(error, "strerror", None) or str(error)
