"""tollhouse evidence"""

import re
import time
from datetime import UTC, datetime
from pathlib import Path

import click

from tollhouse.attestation import layouts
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
    help="TDX: JSON. SEV-SNP: the VCEK, ASK, ARK and CRL. Or the URL of a service.",
)
@click.option("--at", callback=_time, metavar="TIME", help="Check as of this time, in UTC.")
@policy_option
@simulated_option
@json_option
@clean_exit
def command(
    file: Path,
    more: tuple[str, ...],
    collateral: tuple[str, ...],
    at: int,
    policy: Path | None,
    allow_simulated: bool,
    as_json: bool,
) -> None:
    """Check a saved TDX quote or SEV-SNP report, raw or in hex.

    This shows that the hardware is genuine. It says nothing of any connection.
    """
    if more and not collateral:
        raise click.UsageError("give one file of evidence, and the others after --collateral")
    evidence = _read_evidence(file)
    source = collateral_source([*collateral, *more])
    trust = read_trust(policy or Policy(snp_crl_required=False), None, allow_simulated)
    with showing_failure(as_json):
        document = source.for_evidence(evidence) if source else None
        report = verify_evidence(evidence, document, trust, at, pins_required=policy is not None)
    echo_report(report, as_json)


def _read_evidence(file: Path) -> bytes:
    evidence = read_bytes(file, EvidenceError)
    try:
        if _HEX.fullmatch(text := evidence.decode("utf-8-sig", "replace")):
            evidence = bytes.fromhex("".join(text.split()))
        layouts.tee_of(evidence)
    except (EvidenceError, ValueError) as error:
        raise EvidenceError(f"{file}: not a TDX quote or SEV-SNP report, raw or in hex") from error
    return evidence
