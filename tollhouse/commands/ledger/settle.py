"""The ledger's commands that settle fees."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import click
import prometheus_client

from tollhouse.commands.display import printable
from tollhouse.commands.ledger.opening import open_ledger
from tollhouse.commands.ledger.output import json_option, print_json
from tollhouse.commands.options import Connection, connection_options
from tollhouse.ledger import Puller
from tollhouse.ledger.feed import MAX_PAGE
from tollhouse.ledger.puller import INTERVAL

group = click.Group()


class _Diagnostics(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(printable(record.getMessage()), err=True)


@contextmanager
def _diagnostics() -> Iterator[None]:
    logger, handler = logging.getLogger("tollhouse.ledger"), _Diagnostics()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def _serve_metrics(puller: Puller, address: str) -> None:
    host, _, port = address.rpartition(":")
    host = host or "127.0.0.1"
    try:
        server, _ = prometheus_client.start_http_server(
            int(port), host.strip("[]"), registry=puller.metrics.registry
        )
    except (ValueError, OverflowError, OSError) as error:
        raise click.ClickException(f"cannot serve metrics on {address!r}: {error}") from None
    click.echo(f"Metrics are at http://{host}:{server.server_port}/metrics", err=True)


@group.command()
@click.argument("urls", metavar="URL...", nargs=-1, required=True)
@click.option("--once", is_flag=True, help="Settle what is waiting, then exit.")
@click.option(
    "--interval",
    type=click.FloatRange(0.01, 3600),
    default=INTERVAL,
    show_default=True,
    help="Seconds between pulls from a quiet manager.",
)
@click.option(
    "--page-size",
    type=click.IntRange(1, MAX_PAGE),
    default=MAX_PAGE,
    show_default=True,
    help="The most fees in one pull.",
)
@click.option("--metrics", metavar="[HOST:]PORT", help="Serve Prometheus metrics here.")
@json_option
@connection_options
def settle(
    urls: tuple[str, ...],
    once: bool,
    interval: float,
    page_size: int,
    metrics: str | None,
    as_json: bool,
    connection: Connection,
) -> None:
    """Pull fees from managers, settle them, and tell the managers what payers can spend."""
    with open_ledger() as ledger, _diagnostics():
        puller = Puller(ledger, urls, connection.client, page_size=page_size)
        if metrics is not None:
            _serve_metrics(puller, metrics)
        if once:
            results = puller.once()
        else:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            with suppress(KeyboardInterrupt):
                puller.run(threading.Event(), interval)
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
