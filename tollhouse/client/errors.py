"""What can go wrong with a call. Each error says whether the call may have been charged."""

from tollhouse.attestation.errors import TollhouseError
from tollhouse.manifest.price import Price


class BadRequest(TollhouseError, ValueError):
    """The arguments make no valid request. Nothing was sent."""


class ConnectionFailed(TollhouseError):
    """No attested connection could carry the request. The app did not get it."""


class SessionKeyChanged(ConnectionFailed):
    """The app offers another key than the pinned one. Attest it again for the value to pin."""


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
