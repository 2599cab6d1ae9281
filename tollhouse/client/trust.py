"""Turns the caller's arguments and files into what the verifier takes."""

import os
from collections.abc import Sequence
from pathlib import Path

from cryptography import x509

from tollhouse.attestation.bundle import Bundle, prove
from tollhouse.attestation.collateral import CollateralSource
from tollhouse.attestation.files import read_text
from tollhouse.attestation.policy import Policy, PolicyError
from tollhouse.attestation.receipts import Receipt
from tollhouse.attestation.verify import Trust
from tollhouse.client.errors import BadRequest
from tollhouse.client.sums import redo_sum

File = str | os.PathLike[str]


def read_trust(
    policy: Policy | File | None, ca: File | bytes | None, allow_simulated: bool
) -> Trust:
    if not isinstance(policy, Policy):
        policy = Policy() if policy is None else Policy.load(policy)
    authorities = () if ca is None else _authorities(ca)
    return Trust(policy.validated(), authorities, allow_simulated is True)  # and never "false"


def collateral_source(places: File | Sequence[File]) -> CollateralSource | None:
    several = [places] if isinstance(places, str | os.PathLike) else places
    return (
        CollateralSource([p if isinstance(p, str) else Path(p) for p in several])
        if several
        else None
    )


def verify_bundle(
    bundle: Bundle | File, *, policy: Policy | File | None = None, allow_simulated: bool = False
) -> Receipt:
    """The receipt in a bundle, checked offline as of the time of the call."""
    if not isinstance(bundle, Bundle):
        bundle = Bundle.load(bundle)
    receipt = prove(bundle, read_trust(policy, None, allow_simulated)).receipt
    redo_sum(bundle, receipt)
    return receipt


class TokenFile:
    """A token callback that reads the file again whenever it has changed."""

    def __init__(self, path: File) -> None:
        self._path = Path(path)
        self._version: tuple[int, ...] = ()
        self._token = ""

    def __call__(self) -> str:
        try:
            status = self._path.stat()
        except OSError as error:
            raise BadRequest(f"{self._path}: {error.strerror}") from error
        # A pipe, as from `<(command)`, can be read only once.
        changes = (status.st_mtime_ns, status.st_size) if self._path.is_file() else ()
        if (version := (status.st_ino, *changes)) != self._version:
            words = read_text(self._path, BadRequest).split()
            if len(words) != 1:
                raise BadRequest(f"{self._path}: the file must hold one token and nothing else")
            self._token, self._version = words[0], version
        return self._token


def _authorities(ca: File | bytes) -> tuple[x509.Certificate, ...]:
    name = "ca" if isinstance(ca, bytes) else ca
    text = ca if isinstance(ca, bytes) else read_text(Path(ca), PolicyError).encode()
    try:
        return tuple(x509.load_pem_x509_certificates(text))
    except (ValueError, x509.InvalidVersion) as error:
        raise PolicyError(f"{name}: not a PEM certificate") from error
