"""What `import tollhouse` exports."""

from tollhouse.attestation.bundle import Bundle
from tollhouse.attestation.errors import CollateralError, TollhouseError
from tollhouse.attestation.findings import Check
from tollhouse.attestation.policy import Policy, PolicyError, SnpPin, TdxPin
from tollhouse.attestation.receipts import Receipt, ReceiptError
from tollhouse.attestation.sealed.channel import SealError
from tollhouse.attestation.verify import VerificationError
from tollhouse.client.asynchronous import AsyncClient
from tollhouse.client.attesting import Attestation
from tollhouse.client.blocking import Client, Stream
from tollhouse.client.consent import Budget, Consent, Offer
from tollhouse.client.errors import (
    BadRequest,
    ConnectionFailed,
    ConsentRefused,
    OutcomeUnknown,
    PaymentRefused,
    StatusError,
)
from tollhouse.client.responses import AsyncStream, Response
from tollhouse.client.sealed import AsyncSealedClient, SealedClient
from tollhouse.client.sealed_wire import SessionKeyChanged
from tollhouse.client.trust import TokenFile, verify_bundle
from tollhouse.manifest.model import Tool

__all__ = [
    "AsyncClient",
    "AsyncSealedClient",
    "AsyncStream",
    "Attestation",
    "BadRequest",
    "Budget",
    "Bundle",
    "Check",
    "Client",
    "CollateralError",
    "ConnectionFailed",
    "Consent",
    "ConsentRefused",
    "Offer",
    "OutcomeUnknown",
    "PaymentRefused",
    "Policy",
    "PolicyError",
    "Receipt",
    "ReceiptError",
    "Response",
    "SealError",
    "SealedClient",
    "SessionKeyChanged",
    "SnpPin",
    "StatusError",
    "Stream",
    "TdxPin",
    "TokenFile",
    "TollhouseError",
    "Tool",
    "VerificationError",
    "verify_bundle",
]
