"""What `import tollhouse` exports."""

from tollhouse.attestation.bundle import Bundle
from tollhouse.attestation.errors import CollateralError, TollhouseError
from tollhouse.attestation.findings import Check
from tollhouse.attestation.policy import AzurePin, BootPin, Policy, PolicyError, SnpPin, TdxPin
from tollhouse.attestation.receipts import Receipt, ReceiptError
from tollhouse.attestation.report import VerificationError
from tollhouse.attestation.sealed.channel import SealError
from tollhouse.client.asynchronous import AsyncClient
from tollhouse.client.attestation import Attestation
from tollhouse.client.blocking import Client, SealedClient, Stream
from tollhouse.client.consent import Budget, Consent, Offer
from tollhouse.client.errors import (
    BadRequest,
    ConnectionFailed,
    ConsentRefused,
    OutcomeUnknown,
    SessionKeyChanged,
)
from tollhouse.client.responses import Charge, PaymentRefused, Response, StatusError
from tollhouse.client.sdks.httpx_transport import AsyncHttpxTransport, HttpxTransport
from tollhouse.client.sealed import AsyncSealedClient
from tollhouse.client.sign_in.grants import SignInFailed
from tollhouse.client.sign_in.sources import ClientCredentials, Login
from tollhouse.client.streams import AsyncStream
from tollhouse.client.trust import TokenFile, verify_bundle
from tollhouse.manifest.model import Tool

__all__ = [
    "AsyncClient",
    "AsyncHttpxTransport",
    "AsyncSealedClient",
    "AsyncStream",
    "Attestation",
    "AzurePin",
    "BadRequest",
    "BootPin",
    "Budget",
    "Bundle",
    "Charge",
    "Check",
    "Client",
    "ClientCredentials",
    "CollateralError",
    "ConnectionFailed",
    "Consent",
    "ConsentRefused",
    "HttpxTransport",
    "Login",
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
    "SignInFailed",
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
