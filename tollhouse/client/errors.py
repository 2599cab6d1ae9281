"""What can go wrong with a call. Each error says whether the call may have been charged."""

from typing import TYPE_CHECKING

from tollhouse.attestation.errors import TollhouseError

if TYPE_CHECKING:
    from tollhouse.client.responses import Response


class BadRequest(TollhouseError, ValueError):
    """The arguments make no valid request. Nothing was sent."""


class ConnectionFailed(TollhouseError):
    """No attested connection could carry the request. The app did not get it."""


class ConsentRefused(TollhouseError):
    """The caller's own policy would not pay `price` credits. Nothing was charged."""

    def __init__(self, message: str, price: int) -> None:
        super().__init__(message)
        self.price = price


class OutcomeUnknown(TollhouseError):
    """The request was sent, but no whole answer came. A priced call may have been charged.

    Send the same request with this `idempotency_key` to get the answer without a second charge.
    """

    def __init__(self, reason: str, idempotency_key: str | None) -> None:
        super().__init__(reason)
        self.idempotency_key = idempotency_key


class StatusError(TollhouseError):
    """The answer is not a 2xx, so nothing was charged. `code` is set if the manager refused."""

    def __init__(self, response: "Response") -> None:
        super().__init__(f"{response.status}: {response.error}")
        self.response = response
        self.status = response.status
        self.code = response.refusal


class PaymentRefused(StatusError):
    """The manager answered 402: there is no payer, or the payer is blocked."""
