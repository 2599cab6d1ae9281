"""The keyword arguments of clients and of calls."""

from collections.abc import Mapping, Sequence
from typing import TypedDict

from tollhouse.attestation.policy import Policy
from tollhouse.client.consent import Consent
from tollhouse.client.credentials import Token
from tollhouse.client.errors import BadRequest
from tollhouse.client.messages import Body, Params
from tollhouse.client.trust import File
from tollhouse.client.uploads import Files

TIMEOUT_SECONDS = 930  # a little over the manager's own limit


class SharedSettings(TypedDict, total=False):
    token: Token | None
    consent: Consent
    timeout: float
    max_connections: int


class Settings(SharedSettings, total=False):
    policy: Policy | File | None
    ca: File | bytes | None
    allow_simulated: bool
    collateral: File | Sequence[File]
    connect_to: tuple[str, int] | None
    reattest_seconds: float


class SealedSettings(SharedSettings, total=False):
    ca: File | None  # of the gateway's certificate, in place of the system's
    voucher: Mapping[str, object] | None


class CallOptions(TypedDict, total=False):
    headers: Mapping[str, str] | None
    consent: Consent | None
    idempotency_key: str | None
    receipt: bool
    timeout: float | None


class RequestOptions(CallOptions, total=False):
    params: Params | None
    json: object
    body: Body
    form: Params | None
    files: Files | None


def check_names(given: Mapping[str, object], known: frozenset[str]) -> None:
    """A misspelt `policy` or `consent` must not be ignored."""
    if not given.keys() <= known:
        raise TypeError(f"unexpected keyword argument {min(given.keys() - known)!r}")


def checked_timeout(seconds: float | None, default: float) -> float:
    """Once the request is written, it would be too late to find a bad one out."""
    if seconds is not None and not seconds > 0:
        raise BadRequest(f"the timeout must be above 0 seconds, not {seconds}")
    return seconds or default


def client_timeout(settings: SharedSettings) -> float:
    return checked_timeout(settings.get("timeout"), TIMEOUT_SECONDS)


def max_connections(settings: SharedSettings) -> int:
    if (most := settings.get("max_connections", 100)) < 1:
        raise BadRequest("max_connections must be 1 or more")
    return most
