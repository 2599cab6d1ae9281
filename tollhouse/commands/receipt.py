"""tollhouse receipt"""

from datetime import UTC, datetime
from pathlib import Path

import click

from tollhouse.attestation.bundle import Bundle, prove
from tollhouse.client.sums import redo_sum
from tollhouse.client.trust import read_trust
from tollhouse.commands.display import echo_checks, echo_fields, echo_json, showing_failure
from tollhouse.commands.options import (
    FILE,
    clean_exit,
    json_option,
    policy_option,
    simulated_option,
)
from tollhouse.manifest.money import pounds
from tollhouse.wire.price import usage_text


@click.group()
def command() -> None:
    """Check proof of a charge."""


@command.command()
@click.argument("file", type=FILE)
@policy_option
@simulated_option
@json_option
@clean_exit
def verify(file: Path, policy: Path | None, allow_simulated: bool, as_json: bool) -> None:
    """Check a bundle from `call --receipt`, offline and as of the time of the call."""
    bundle = Bundle.load(file)
    with showing_failure(as_json):
        proven = prove(bundle, read_trust(policy, None, allow_simulated))
    receipt = proven.receipt
    price = redo_sum(bundle, receipt)
    if as_json:
        bodies = {"bodies_included": bundle.exchange is not None}
        echo_json({"receipt": receipt.document(), **bodies, **proven.report.document()})
        return
    readable = {
        "credits": f"{receipt.credits} ({pounds(receipt.credits)})",
        "time": f"{datetime.fromtimestamp(receipt.time, UTC):%Y-%m-%dT%H:%M:%SZ}",
        "bodies": "match their hashes" if bundle.exchange else "not in the bundle",
    }
    if receipt.usage:
        recounted = "; the bodies bear them out" if bundle.exchange else ""
        readable["usage"] = usage_text(receipt.usage) + recounted
        readable["sum"] = f"redone: {price}"
    echo_fields(receipt.document() | readable)
    click.echo()
    echo_checks(proven.report)
