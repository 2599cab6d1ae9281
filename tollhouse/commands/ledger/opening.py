"""Opens the ledger that `--db` names."""

from collections.abc import Iterator
from contextlib import contextmanager

import click

from tollhouse.ledger import Ledger, LedgerError


@contextmanager
def open_ledger(*, create: bool = False) -> Iterator[Ledger]:
    """Few commands may create one: a mistyped path must not pass an audit or swallow fees."""
    location = click.get_current_context().obj
    if location is None:
        raise click.UsageError("name the ledger: tollhouse ledger --db PATH_OR_URL ...")
    try:
        with Ledger(location, create=create) as ledger:
            yield ledger
    except LedgerError as error:
        raise click.ClickException(str(error)) from None
