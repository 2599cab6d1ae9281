"""What `settle` and `serve` share: the puller's options, its diagnostics and its stopping."""

import functools
import logging
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import click
import prometheus_client

from tollhouse.commands.display import printable
from tollhouse.commands.options import Command, Connection, connection_options
from tollhouse.ledger import Ledger, Puller
from tollhouse.ledger.feed import MAX_PAGE
from tollhouse.ledger.puller import INTERVAL


@dataclass(frozen=True, slots=True)
class Pulling:
    connection: Connection
    interval: float
    page_size: int
    metrics: str | None

    def puller(self, ledger: Ledger, urls: Sequence[str]) -> Puller:
        puller = Puller(ledger, urls, self.connection.client, page_size=self.page_size)
        if self.metrics is not None:
            _serve_metrics(puller, self.metrics)
        return puller


def pulling_options(command: Command) -> Command:
    """Adds the options, and passes them to the command as one argument, `pulling`."""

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
    @connection_options
    @functools.wraps(command)
    def run(*arguments: Any, **options: Any) -> Any:
        pulling = Pulling(*map(options.pop, ("connection", "interval", "page_size", "metrics")))
        return command(*arguments, pulling=pulling, **options)

    return run


@contextmanager
def until_interrupted() -> Iterator[None]:
    """Ctrl-C or SIGTERM ends the block, and the command goes on after it."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        yield


class _Diagnostics(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(printable(self.format(record), keep="\n" if record.exc_info else ""), err=True)


@contextmanager
def diagnostics() -> Iterator[None]:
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
