"""Shows what a manager or a file said, on a terminal that must not obey any of it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import click
import msgspec

from tollhouse.attestation.report import Report, VerificationError
from tollhouse.wire.printable import printable as printable

_COLOURS = {"passed": "green", "failed": "red"}
_SHOWN_BELOW = ("checks", "verified", "tcb_versions", "release", "proved", "trusted")


def echo_json(document: object) -> None:
    text = msgspec.json.format(msgspec.json.encode(document)).decode()
    if not text.isascii() or "\x7f" in text:  # JSON leaves DEL and the C1 controls as they are
        text = text.translate({code: f"\\u{code:04x}" for code in range(0x7F, 0xA0)})
    click.echo(text)


def echo_fields(fields: Mapping[str, object]) -> None:
    width = max(map(len, fields), default=0)
    for name, value in fields.items():
        click.echo(f"{name:<{width}}  {printable(str(value))}")


def echo_checks(report: Report) -> None:
    for check in report.checks:
        outcome = click.style(f"{check.outcome:<11}", fg=_COLOURS.get(check.outcome, "yellow"))
        click.echo(f"{check.number:>2}  {outcome}  {check.name:<19}  {printable(check.detail)}")
    if report.proved:
        click.echo(f"\nProved: {report.proved}.")
    if report.trusted:
        click.echo(f"Still trusted: {'; '.join(report.trusted)}.")


def echo_report(report: Report, as_json: bool, more: Mapping[str, str] | None = None) -> None:
    document = {**report.document(), **(more or {})}
    if as_json:
        echo_json(document)
        return
    seen: dict[str, object] = {}
    for name, value in document.items():
        if name == "measurements":
            seen |= value
        elif value and name not in _SHOWN_BELOW:
            seen[name] = value
    echo_fields(seen)
    click.echo()
    echo_checks(report)


@contextmanager
def showing_failure(as_json: bool) -> Iterator[None]:
    """Shows what was seen even if it did not pass."""
    try:
        yield
    except VerificationError as error:
        echo_report(error.attestation, as_json)
        raise
