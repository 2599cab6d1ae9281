"""tollhouse connect"""

import contextlib
import functools
import socket

import click
import msgspec
import uvloop

from tollhouse.client.consent import Budget, Consent
from tollhouse.client.messages import split_url
from tollhouse.client.sdks.forwarder import Forwarder, Report
from tollhouse.commands.display import echo_fields, printable, showing_failure
from tollhouse.commands.listening import open_listener
from tollhouse.commands.options import Connection, connection_options, json_option, max_price_option
from tollhouse.connect import LocalEndpoint
from tollhouse.loopback import stop_signal
from tollhouse.manifest.money import in_both_units
from tollhouse.wire.price import usage_text


@click.command()
@click.argument("url")
@click.option(
    "--listen", default="127.0.0.1:0", metavar="HOST:PORT", help="Default: any free loopback port."
)
@click.option(
    "--budget",
    type=click.IntRange(0),
    required=True,
    metavar="CREDITS",
    help="The most to pay in all, until this process ends.",
)
@max_price_option
@json_option
@connection_options
def command(
    url: str, listen: str, budget: int, max_price: int | None, as_json: bool, connection: Connection
) -> None:
    """Give any SDK a local base URL and API key that lead to the app at URL.

    It verifies the app, holds the token, approves prices within the budget and logs each charge.
    """
    total = Budget(budget)
    settings = connection.settings_for(url, consent=Consent(max_price=max_price, budget=total))
    listener = open_listener(listen, why_only_loopback="since nothing encrypts it")
    with listener, showing_failure(as_json):
        forwarder = Forwarder(url, functools.partial(_log_charge, total), **settings)
        uvloop.run(_run(forwarder, listener, split_url(url)[1].rstrip("/"), as_json))


async def _run(forwarder: Forwarder, listener: socket.socket, path: str, as_json: bool) -> None:
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(forwarder.close)
        attestation = await forwarder.client.attest()
        if attestation.served is None:
            raise click.ClickException("that is a manager's own address; name an app's host")
        endpoint = LocalEndpoint(forwarder, listener)
        await endpoint.start()
        stack.push_async_callback(endpoint.close)
        stopped = stop_signal()
        evidence = "SIMULATED evidence" if attestation.simulated else attestation.tee
        _note(f"Verified {attestation.image_digest} ({evidence})")
        _note("Whoever has this key can spend the budget until you press Ctrl-C.")
        access = {"url": endpoint.guard.url + path, "api_key": endpoint.guard.secret}
        if as_json:  # on one line, since a script cannot wait for the output's end
            click.echo(msgspec.json.encode(access))
        else:
            echo_fields(access)
        await stopped.wait()


def _log_charge(budget: Budget, report: Report) -> None:
    offer, head, complete = report
    if head is None:
        what = f"no answer came; at most {in_both_units(offer.credits)}"
    elif head.pending or (
        not (complete or head.outcome.confirmed) and "X-Billing-Charged" in head.headers
    ):
        # A fee that the head states is void if it was the app that broke off.
        what = f"ended early; at most {in_both_units(head.charged or offer.credits)}"
    else:
        what = f"{'replayed' if head.replayed else 'charged'} {in_both_units(head.charged)}"
        what += f" for {usage_text(head.usage)}" if head.usage else ""
    call = f", call {head.call_id}" if head and head.call_id else ""
    _note(f"{offer.tool.name}: {what}{call}; {budget.remaining} credits left")


def _note(text: str) -> None:
    with contextlib.suppress(OSError):  # a log that nobody reads must not fail a paid call
        click.echo(printable(text), err=True)
