"""`tollhouse ledger`. Its subcommands are imported on use, since they need an extra."""

import importlib
from collections.abc import Iterator

import click

from tollhouse.extras import HAS_LEDGER, how_to_install


def _groups() -> Iterator[click.Group]:
    """One by one, so that a top-up does not wait for the client library to load."""
    if not HAS_LEDGER:
        raise click.ClickException(f"the ledger needs an extra: {how_to_install('ledger')}")
    for part in ("transfers", "reports", "api_keys", "settle", "serve"):
        yield importlib.import_module(f"tollhouse.commands.ledger.{part}").group


class _LedgerGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(name for group in _groups() for name in group.commands)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return next(filter(None, (group.commands.get(cmd_name) for group in _groups())), None)


@click.group("ledger", cls=_LedgerGroup)
@click.option(
    "--db",
    metavar="PATH_OR_URL",
    envvar="TOLLHOUSE_LEDGER",
    show_envvar=True,
    help="A SQLite file, or postgresql://USER@HOST/DATABASE.",
)
@click.pass_context
def command(context: click.Context, db: str | None) -> None:
    """Settle fees into credit, and keep the accounts."""
    context.obj = db
