"""What a call has cost, as far as that is known, and its receipt."""

from dataclasses import dataclass, field

from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_der_public_key

from tollhouse.attestation.receipts import ReceiptError, read_receipt
from tollhouse.client.asynchronous import AsyncClient
from tollhouse.client.responses import Charge, Head
from tollhouse.explorer.listing import Document
from tollhouse.wire.price import Usage

_DOUBTS = {
    "running": "The app is still at work, and is paid if it succeeds.",
    "unknown": "The manager has no record by which to tell.",
}


@dataclass
class Fee:
    credits: int = 0
    unconfirmed: bool = False
    bundle: bytes = b""  # as `tollhouse receipt verify` reads it
    _usage: Usage = field(default_factory=dict)
    _receipt: Document | None = None
    _no_receipt: str = ""
    _doubt: str = ""

    def document(self) -> Document:
        return {
            "charged": self.credits,
            "usage": self._usage,
            "doubt": self.unconfirmed and (self._doubt or "Asking the manager…"),
            "receipt": self._receipt,
            "no_receipt": self._no_receipt,
        }

    def learn_from_answer(self, answer: Head) -> None:
        if answer.charged and not answer.pending:
            self._take(answer.charged, answer)
        self.unconfirmed = answer.pending and not self.credits

    async def ask(self, client: AsyncClient, key: str) -> None:
        charge = await client.charge_for(key)
        self.unconfirmed, self._doubt = charge.state in _DOUBTS, _DOUBTS.get(charge.state, "")
        if charge.credits:
            self._take(charge.credits, charge)

    @staticmethod
    async def stands(client: AsyncClient, key: str) -> bool:
        return (await client.charge_for(key)).state == "charged"

    def _take(self, credits: int, source: Head | Charge) -> None:
        self.credits, self._usage = credits, source.usage
        try:
            bundle = source.bundle
        except ReceiptError as error:
            self._no_receipt = str(error)
            return
        key = load_der_public_key(bundle.session.key)
        if not isinstance(key, ec.EllipticCurvePublicKey):
            raise TypeError("a checked receipt must have an attested ECDSA key")
        self._receipt = read_receipt(bundle.receipt, key).document()
        self.bundle = bundle.to_json()
