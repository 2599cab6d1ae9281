"""tollhouse evidence"""

import re
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import click
import msgspec

from tollhouse.attestation import hcl, layouts
from tollhouse.attestation.encoding import from_b64u
from tollhouse.attestation.errors import EvidenceError
from tollhouse.attestation.files import read_bytes
from tollhouse.attestation.policy import Policy
from tollhouse.attestation.verify import verify_evidence
from tollhouse.client.trust import collateral_source, read_trust
from tollhouse.commands.display import echo_report, showing_failure
from tollhouse.commands.options import (
    FILE,
    clean_exit,
    json_option,
    policy_option,
    simulated_option,
)

_HEX = re.compile(r"[0-9a-fA-F\s]+", re.ASCII)
_Byte = Annotated[int, msgspec.Meta(ge=0, le=255)]


class _ListedQuote(msgspec.Struct):
    message: list[_Byte]
    signature: list[_Byte]
    pcrs: list[list[_Byte]]


class _ListedAttestation(msgspec.Struct):
    quote: _ListedQuote


class _Listed(msgspec.Struct):
    """Azure's evidence on TDX, as Flashbots' attested-tls writes it."""

    hcl_report_base64: str
    tdx_quote_base64: str
    tpm_attestation: _ListedAttestation


def _time(_context: click.Context, _option: object, text: str | None) -> int:
    if text is None:
        return int(time.time())
    try:
        unix = text.isdecimal() and len(text) != len("20250701")
        moment = datetime.fromtimestamp(int(text), UTC) if unix else datetime.fromisoformat(text)
        seconds = int((moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp())
    except (ValueError, OverflowError, OSError):
        seconds = -1
    if not 0 <= seconds < 2**37:
        raise click.BadParameter("give Unix seconds, or a time such as 2025-07-01T12:00Z")
    return seconds


@click.command()
@click.argument("file", type=FILE)
@click.argument("more", nargs=-1, metavar="")  # lets one --collateral take several files
@click.option(
    "--collateral",
    multiple=True,
    metavar="FILE...",
    help="TDX: JSON. SEV-SNP: the VCEK or VLEK, its issuers and the CRL. Or the URL of a service.",
)
@click.option("--at", callback=_time, metavar="TIME", help="Check as of this time, in UTC.")
@click.option("--boot-log", type=FILE, help="The TPM's event log, or the CCEL, to replay.")
@policy_option
@simulated_option
@json_option
@clean_exit
def command(
    file: Path,
    more: tuple[str, ...],
    collateral: tuple[str, ...],
    at: int,
    boot_log: Path | None,
    policy: Path | None,
    allow_simulated: bool,
    as_json: bool,
) -> None:
    """Check a saved TDX quote or SEV-SNP report, raw or in hex, or Azure's evidence in JSON.

    This shows that the hardware is genuine. It says nothing of any connection.
    """
    if more and not collateral:
        raise click.UsageError("give one file of evidence, and the others after --collateral")
    evidence = read_evidence(file)
    source = collateral_source([*collateral, *more])
    trust = read_trust(policy or Policy(snp_crl_required=False), None, allow_simulated)
    log = read_bytes(boot_log, EvidenceError) if boot_log else None
    with showing_failure(as_json):
        document = source.for_evidence(evidence) if source else None
        report = verify_evidence(
            evidence, document, trust, at, pins_required=policy is not None, boot_log=log
        )
    echo_report(report, as_json)


def read_evidence(file: Path) -> bytes:
    evidence = read_bytes(file, EvidenceError)
    text = evidence.decode("utf-8-sig", "replace")
    if text.lstrip().startswith("{"):
        return _read_azure(file, text)
    try:
        if _HEX.fullmatch(text):
            evidence = bytes.fromhex("".join(text.split()))
        layouts.tee_of(evidence)
    except (EvidenceError, ValueError) as error:
        raise EvidenceError(f"{file}: not a TDX quote or SEV-SNP report, raw or in hex") from error
    return evidence


def _read_azure(file: Path, text: str) -> bytes:
    try:
        if "tpm_attestation" not in msgspec.json.decode(text, type=dict[str, msgspec.Raw]):
            return hcl.AzureEvidence.read(text.encode()).encode()
        listed = msgspec.json.decode(text, type=_Listed)
        quote = listed.tpm_attestation.quote
        return hcl.AzureEvidence(
            hcl.HclReport.read(from_b64u(listed.hcl_report_base64)),
            from_b64u(listed.tdx_quote_base64),
            hcl.TpmQuote(
                bytes(quote.message), bytes(quote.signature), tuple(map(bytes, quote.pcrs))
            ),
        ).encode()
    except (EvidenceError, ValueError, RecursionError) as error:
        raise EvidenceError(
            f"{file}: not a TDX quote, an SEV-SNP report or Azure's evidence: {error}"
        ) from error
