"""The head of an answer, whole answers, and the errors that carry one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import msgspec

from tollhouse.attestation.bundle import Bundle
from tollhouse.attestation.errors import TollhouseError
from tollhouse.attestation.receipts import ReceiptError
from tollhouse.client.attestation import Attestation
from tollhouse.client.receipt_checker import ReceiptChecker
from tollhouse.wire.charges import State, Statement
from tollhouse.wire.price import Usage, credits_in, usage_in

_ERROR_CHARACTERS = 500


NOT_ASKED_FOR = "no receipt was asked for"
NOT_CHARGED = "the call was not charged"


def _bundle_or_why_not(bundle: Bundle | str) -> Bundle:
    if isinstance(bundle, str):
        raise ReceiptError(f"there is no receipt: {bundle}")
    return bundle


@dataclass(frozen=True, slots=True)
class Charge:
    """What the manager says became of an idempotency key."""

    state: State
    credits: int
    usage: Usage
    call_id: str | None
    _bundle: Bundle | str = field(repr=False)

    @classmethod
    def of(cls, said: Statement, checker: ReceiptChecker | None) -> Self:
        bundle: Bundle | str
        if said.state != "charged":
            bundle = NOT_CHARGED if said.state == "not_charged" else "the fee is not confirmed"
        elif checker is None:
            bundle = "this client has no unconfirmed call with that key that asked for one"
        elif said.receipt is None:
            bundle = "the manager has kept none; a kept answer comes with one when it is repeated"
        else:
            try:
                bundle = checker.bundle(said.receipt, said.call_id, said.credits, whole=False)
            except TollhouseError as error:
                bundle = str(error)
        return cls(said.state, said.credits, said.usage or {}, said.call_id, bundle)

    @property
    def bundle(self) -> Bundle:
        """The checked receipt. Raises ReceiptError."""
        return _bundle_or_why_not(self._bundle)


@dataclass(slots=True)
class Outcome:
    """What the head of an answer settles."""

    status: int
    headers: Mapping[str, str]
    attestation: Attestation | None  # None in a sealed session
    idempotency_key: str | None
    trailers: Mapping[str, str] | None = None  # which end a metered stream with its fee
    bundle: Bundle | str = NOT_ASKED_FOR  # or why there is none
    broke: bool = False  # so the fee in the head may not have been charged
    confirmed: Charge | None = None  # of an answer that was not read to its end


class Head:
    """What whole and streamed answers have in common."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self.status = outcome.status
        self.headers = outcome.headers  # any case will do; `getall(name)` gives repeats
        self.attestation = outcome.attestation
        self.idempotency_key = outcome.idempotency_key

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.status}, charged {self.charged}>"

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def charged(self) -> int:
        """The fee of `call_id`, in credits. A replay names the first call's fee and adds none."""
        if confirmed := self.outcome.confirmed:
            return confirmed.credits
        return credits_in(self._stated.get("X-Billing-Charged", ""))

    @property
    def usage(self) -> Usage:
        """The counts for which a metered price was charged."""
        if confirmed := self.outcome.confirmed:
            return confirmed.usage
        return usage_in(self._stated.get("X-Billing-Usage", ""))

    @property
    def pending(self) -> bool:
        """Whether this is a stream whose fee is not yet known: a metered one, or one that broke."""
        if self.outcome.confirmed or not self.ok or self.call_id is None:
            return False
        return self.outcome.broke or "X-Billing-Charged" not in self._stated

    @property
    def _stated(self) -> Mapping[str, str]:
        trailers = self.outcome.trailers
        return trailers if trailers and "X-Billing-Charged" not in self.headers else self.headers

    @property
    def call_id(self) -> str | None:
        return self.headers.get("X-Billing-Call-Id")

    @property
    def replayed(self) -> bool:
        return self.headers.get("Idempotent-Replayed") == "true"

    @property
    def refusal(self) -> str | None:
        """The manager's code, if it answered in the app's place."""
        return self.headers.get("X-Tollhouse-Refusal")

    @property
    def bundle(self) -> Bundle:
        """The checked receipt. Raises ReceiptError here, so that a paid answer is never lost."""
        if (confirmed := self.outcome.confirmed) and self.outcome.bundle != NOT_ASKED_FOR:
            return confirmed.bundle
        return _bundle_or_why_not(self.outcome.bundle)


class Response(Head):
    def __init__(self, outcome: Outcome, body: bytes) -> None:
        super().__init__(outcome)
        self.body = body

    @property
    def text(self) -> str:
        return self.body.decode("utf-8-sig", "replace")

    def json(self) -> Any:
        return msgspec.json.decode(self.body)

    @property
    def error(self) -> str:
        """The `error` of a JSON refusal, or else the start of the body."""
        try:
            text = str(self.json()["error"])
        except (ValueError, LookupError, TypeError, RecursionError):
            text = self.text
        return text.strip()[:_ERROR_CHARACTERS] or "no reason given"

    def raise_for_status(self) -> "Response":
        if not self.ok:
            raise StatusError(self)
        return self


class StatusError(TollhouseError):
    """The answer is not a 2xx, so nothing was charged. `code` is set if the manager refused."""

    def __init__(self, response: Response) -> None:
        super().__init__(f"{response.status}: {response.error}")
        self.response = response
        self.status = response.status
        self.code = response.refusal


class _PayerRefusal(msgspec.Struct):
    reason: str | None = None
    missing: int | None = None
    top_up_url: str | None = None


class PaymentRefused(StatusError):
    """The manager answered 402: there is no payer, or the payer is refused for `reason`."""

    def __init__(self, response: Response) -> None:
        super().__init__(response)
        try:
            said = msgspec.json.decode(response.body, type=_PayerRefusal)
        except (ValueError, RecursionError):
            said = _PayerRefusal()
        self.reason, self.missing, self.top_up_url = said.reason, said.missing, said.top_up_url

    def __str__(self) -> str:
        return super().__str__() + (f" ({self.reason[:32]})" if self.reason else "")
