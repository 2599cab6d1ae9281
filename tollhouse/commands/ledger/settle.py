"""The ledger's commands that settle fees."""

import threading

import click

from tollhouse.commands.display import printable
from tollhouse.commands.ledger.opening import open_ledger
from tollhouse.commands.ledger.output import json_option, print_json
from tollhouse.commands.ledger.pulling import (
    Pulling,
    diagnostics,
    pulling_options,
    until_interrupted,
)

group = click.Group()


@group.command()
@click.argument("urls", metavar="URL...", nargs=-1, required=True)
@click.option("--once", is_flag=True, help="Settle what is waiting, then exit.")
@json_option
@pulling_options
def settle(urls: tuple[str, ...], once: bool, as_json: bool, pulling: Pulling) -> None:
    """Pull fees from managers, settle them, and tell the managers what payers can spend."""
    with open_ledger() as ledger, diagnostics():
        puller = pulling.puller(ledger, urls)
        if once:
            results = puller.once()
        else:
            with until_interrupted():
                puller.run(threading.Event(), pulling.interval)
            results = puller.results
    if as_json:
        print_json([vars(result) for result in results])
    else:
        for result in results:
            if result.error is None or result.settled or result.parked:
                click.echo(
                    f"{result.manager}: settled {result.settled:,} ({result.credits:,} credits), "
                    f"seen before {result.duplicates:,}, parked {result.parked:,}; "
                    f"payers blocked: {result.blocked:,}"
                )
    if once and (failed := [result for result in results if result.error is not None]):
        lines = (printable(f"{result.manager}: {result.error}") for result in failed)
        raise click.ClickException("\n".join(lines))


@group.command()
@click.argument("ids", metavar="[ID]...", nargs=-1, type=int)
@json_option
def retry(ids: tuple[int, ...], as_json: bool) -> None:
    """Try parked events again: these, or all."""
    with open_ledger() as ledger:
        retried = ledger.retry(ids or None)
    if as_json:
        print_json({"settled": retried.settled, "parked": retried.parked})
    else:
        click.echo(f"Settled {retried.settled:,}, still parked {retried.parked:,}.")


@group.command()
@click.argument("ids", metavar="ID...", nargs=-1, type=int, required=True)
def dismiss(ids: tuple[int, ...]) -> None:
    """Take parked events off the list. They are kept."""
    with open_ledger() as ledger:
        click.echo(f"Dismissed {ledger.dismiss(ids):,}.")
