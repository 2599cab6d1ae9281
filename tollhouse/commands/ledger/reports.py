"""The ledger's commands that only read."""

from collections.abc import Callable
from datetime import date, datetime
from operator import attrgetter

import click

from tollhouse.commands.ledger.opening import open_ledger
from tollhouse.commands.ledger.output import (
    columns_of,
    format_options,
    json_option,
    print_json,
    print_records,
    print_rows,
)
from tollhouse.ledger import Balance, Earnings, Incident, Invoice, Line, Parked
from tollhouse.ledger.earnings import GROUPINGS, USUAL_GROUPINGS
from tollhouse.wire.printable import printable

group = click.Group()
usage_option = click.option("--usage", is_flag=True, help="In CSV, give metered fees' counts too.")


def _columns(kind: type, style: str, usage: bool) -> list[str]:
    return [name for name in columns_of(kind) if name != "usage" or usage or style != "csv"]


def _day(_context: click.Context, _option: click.Parameter, value: datetime | None) -> date | None:
    return None if value is None else value.date()


def period_options(function: Callable[..., None]) -> Callable[..., None]:
    for name, which in (("--until", "last"), ("--since", "first")):
        text = f"The {which} day, in UTC."
        option = click.option(name, type=click.DateTime(["%Y-%m-%d"]), callback=_day, help=text)
        function = option(function)
    return function


@group.command()
@format_options
@click.option("--pockets", is_flag=True, help="In JSON, give each balance's parts too.")
def balances(style: str, pockets: bool) -> None:
    """Show every account's balance, and the platform's."""
    with open_ledger() as ledger:
        found = ledger.balances()
    columns = columns_of(Balance)
    values = attrgetter(*columns)
    if style != "json":
        # An account may be named "platform", so the kind has a column of its own.
        rows = [("account", *values(each)) for each in found.details]
        rows.append(("platform", None, found.platform, *[None] * len(columns[2:])))
        print_rows(style, ["kind", *columns], rows)
    elif pockets:
        parts = {
            each.account: dict(zip(columns[1:], values(each)[1:], strict=True))
            for each in found.details
        }
        print_json({"accounts": parts, "platform": found.platform})
    else:
        print_json({"accounts": found.accounts, "platform": found.platform})


@group.command()
@click.argument("account")
@period_options
@format_options
@usage_option
@click.option(
    "--balances", is_flag=True, help="In JSON and CSV, give the opening and closing balances too."
)
def statement(
    account: str, since: date | None, until: date | None, style: str, usage: bool, balances: bool
) -> None:
    """List an account's fees and transfers, with its running balance."""
    with open_ledger() as ledger:
        balances = balances or style == "table"
        lines = ledger.statement(account, since=since, until=until, balances=balances)
        print_records(style, _columns(Line, style, usage), lines)


@group.command()
@click.option(
    "--by",
    default=",".join(USUAL_GROUPINGS),
    show_default=True,
    help=f"What makes a row: any of {', '.join(GROUPINGS)}.",
)
@click.option("--owner", metavar="ACCOUNT", help="Only this owner's apps.")
@period_options
@format_options
@usage_option
def earnings(
    by: str, owner: str | None, since: date | None, until: date | None, style: str, usage: bool
) -> None:
    """Show what owners earned, by app, tool, day or month."""
    groupings = by.replace(",", " ").split()
    with open_ledger() as ledger:
        rows = ledger.earnings(groupings, owner=owner, since=since, until=until)
    unused = set(GROUPINGS) - {*groupings, *(["app"] if "tool" in groupings else [])}
    if "app" in unused:
        unused.add("manager")
    columns = _columns(Earnings, style, usage)
    print_records(style, [name for name in columns if name not in unused], rows)


@group.command()
@format_options
def invoices(style: str) -> None:
    """List the invoices, and whether each is issued, paid or void."""
    with open_ledger() as ledger:
        print_records(style, columns_of(Invoice), ledger.invoices())


@group.command()
@format_options
def apps(style: str) -> None:
    """List the registered apps."""
    with open_ledger() as ledger:
        rows = [
            (app.app, app.manager, app.owner, app.issuer, app.account_of("SUBJECT"))
            for app in ledger.apps()
        ]
    print_rows(style, ["app", "manager", "owner", "issuer", "accounts"], rows)


@group.command()
@click.option("--all", "everything", is_flag=True, help="Also those since settled or dismissed.")
@format_options
def parked(everything: bool, style: str) -> None:
    """List the events that could not be settled, and why."""
    with open_ledger() as ledger:
        print_records(style, columns_of(Parked), ledger.parked(everything=everything))


@group.command()
@format_options
def incidents(style: str) -> None:
    """List the gaps, new epochs and restored disks seen in managers' feeds."""
    with open_ledger() as ledger:
        print_records(style, columns_of(Incident), ledger.incidents())


@group.command()
@json_option
def audit(as_json: bool) -> None:
    """Recompute every balance, and fail on any difference."""
    with open_ledger() as ledger:
        found = ledger.audit()
    if as_json:
        print_json({name: getattr(found, name) for name in ["ok", *columns_of(type(found))]})
    elif found.ok:
        click.echo(
            f"The books agree. Transactions: {found.transactions:,}. Fees: {found.fees:,}. "
            f"Accounts: {found.accounts:,}."
        )
    else:
        click.echo("\n".join(map(printable, found.listed)))
    if not found.ok:
        raise click.ClickException(f"the audit failed; differences found: {found.differences:,}")
