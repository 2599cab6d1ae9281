"""tollhouse call"""

import codecs
import os
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import click
import msgspec

from tollhouse.client.blocking import Client, Stream
from tollhouse.client.consent import Consent
from tollhouse.client.errors import ConsentRefused, OutcomeUnknown
from tollhouse.client.messages import split_url
from tollhouse.client.options import RequestOptions
from tollhouse.client.uploads import Files, OneFile
from tollhouse.commands.call_request import request_by_name, request_by_url
from tollhouse.commands.display import echo_json, printable
from tollhouse.commands.options import NEW_FILE, Connection, connection_options, json_option
from tollhouse.manifest.money import in_both_units
from tollhouse.wire.price import usage_text


def _json_body(_context: click.Context, _option: object, text: str | None) -> bytes:
    if text is None:
        return b""
    try:
        if text.startswith("@"):
            with click.open_file(text[1:], "rb") as file:
                text = file.read().decode("utf-8-sig")
        body = text.encode()
        msgspec.json.decode(body, type=msgspec.Raw)
    except OSError as error:
        raise click.BadParameter(f"{text[1:]}: {error.strerror}") from error
    except UnicodeError as error:
        raise click.BadParameter("it is not UTF-8") from error
    except (msgspec.DecodeError, RecursionError) as error:
        raise click.BadParameter(f"it is not JSON: {error}") from error
    return body


def _files(_context: click.Context, _option: object, given: tuple[str, ...]) -> Files:
    files: dict[str, list[OneFile]] = {}
    for each in given:
        name, _, path = each.partition("=")
        if not (name and path):
            raise click.BadParameter('it must look like "audio=speech.wav"')
        files.setdefault(name, []).append(Path(path))
    return files


@click.command()
@click.argument("url")
@click.option("--tool", metavar="NAME", help="Call this tool of the app at URL.")
@click.option(
    "--data",
    metavar="JSON",
    callback=_json_body,
    help="The tool's arguments. @FILE reads a file, @- stdin.",
)
@click.option(
    "--file", "files", multiple=True, metavar="NAME=PATH", callback=_files, help="Upload a file."
)
@click.option("--method", help="Default: the route's only one; else POST, or GET with no --data.")
@click.option(
    "--max-price", type=click.IntRange(0), metavar="CREDITS", help="Pay up to this without asking."
)
@click.option("--receipt", type=NEW_FILE, help="Save proof of the charge to this file.")
@click.option("--idempotency-key", help="Repeat an earlier call without paying twice.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 30 * 86400, min_open=True),
    metavar="SECONDS",
    help="Give up after this much silence.",
)
@json_option
@connection_options
def command(
    url: str,
    tool: str | None,
    data: bytes,
    files: Files,
    method: str | None,
    max_price: int | None,
    receipt: Path | None,
    idempotency_key: str | None,
    timeout: float | None,
    as_json: bool,
    connection: Connection,
) -> None:
    """Call the tool at URL and print its answer.

    A priced tool needs --max-price, or on a terminal your answer to a question.
    """
    # Found out before paying, not after. Unlike pathlib's, these never raise on an odd path.
    if receipt and not os.path.isdir(os.path.dirname(os.path.realpath(receipt))):
        raise click.BadParameter(f"{receipt.parent} is not a folder", param_hint="--receipt")
    target = split_url(url)[1]
    if tool and (target != "/" or method):
        raise click.UsageError("with --tool, give the app's URL with no path, and no --method")
    options = RequestOptions(
        receipt=receipt is not None,
        idempotency_key=idempotency_key,
        timeout=timeout,
    )
    with connection.client(url) as client, ExitStack() as stack:
        served = client.attest().served
        if tool:
            method, target, body = request_by_name(served, tool, data, files)
        else:
            method, target, body = request_by_url(served, target, method, data, files)
        options.update(body)
        try:
            answer = _open(stack, client, method, target, max_price, options)
            if not answer.ok and not as_json:
                failure = answer.read()
                if not answer.refusal:
                    _write([failure.body])
                failure.raise_for_status()
            _show(answer, as_json)
        except OutcomeUnknown as error:
            if key := error.idempotency_key:
                raise click.ClickException(
                    f"{error}. It may have been charged: to retry without paying twice, add "
                    f"--idempotency-key {printable(key)}"
                ) from error
            raise
    if answer.charged:
        _report_charge(answer, receipt)
    elif receipt:
        click.echo("Nothing was charged, so there is no receipt.", err=True)


def _open(
    stack: ExitStack,
    client: Client,
    method: str,
    target: str,
    max_price: int | None,
    options: RequestOptions,
) -> Stream:
    options["consent"] = Consent(max_price=max_price)
    while True:
        try:
            return stack.enter_context(client.stream(method, target, **options))
        except ConsentRefused as refusal:
            if max_price is not None:
                raise
            price = refusal.rule
            if not sys.stdin.isatty():
                raise click.ClickException(
                    f"this call charges {price}; to pay it, add --max-price {refusal.price}"
                ) from refusal
            click.confirm(f"{price}?", abort=True, err=True)
            options["consent"] = Consent(max_price=refusal.price)


def _show(answer: Stream, as_json: bool) -> None:
    if not as_json:
        _write(answer)
        return
    response = answer.read()
    try:
        body = response.json()
    except (ValueError, RecursionError):
        body = response.text
    fields = ("status", "charged", "call_id", "replayed", "refusal", "idempotency_key")
    usage = {"usage": response.usage} if response.usage else {}
    echo_json({name: getattr(response, name) for name in fields} | usage | {"body": body})
    response.raise_for_status()


def _write(pieces: Iterable[bytes]) -> None:
    """To a pipe, the exact bytes. To a terminal, text that cannot command it."""
    if not sys.stdout.isatty():
        for piece in pieces:
            click.echo(piece, nl=False)
        return
    text = "\n"
    for text in codecs.iterdecode(pieces, "utf-8", "replace"):
        click.echo(printable(text.replace("\r\n", "\n"), keep="\n\t"), nl=False)
    click.echo(nl=not text.endswith("\n"))


def _report_charge(answer: Stream, receipt: Path | None) -> None:
    verb = "Already charged" if answer.replayed else "Charged"
    amount = in_both_units(answer.charged)
    if answer.usage:
        amount += f" for {usage_text(answer.usage)}"
    click.echo(printable(f"{verb} {amount}, call {answer.call_id}"), err=True)
    if receipt:
        try:
            answer.bundle.save(receipt)
        except OSError as error:
            raise click.ClickException(
                f"{receipt}: {error.strerror}. For the receipt, repeat the call with "
                f"--idempotency-key {printable(answer.idempotency_key or '')}"
            ) from error
