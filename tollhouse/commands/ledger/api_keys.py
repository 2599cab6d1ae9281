"""`tollhouse ledger api-key`."""

from typing import Any

import click

from tollhouse.commands.ledger.opening import open_ledger
from tollhouse.commands.ledger.output import (
    columns_of,
    format_options,
    json_option,
    print_json,
    print_records,
)
from tollhouse.ledger import ApiKey
from tollhouse.ledger.api_keys import DEFAULT_DAYS
from tollhouse.ledger.csv_text import date_text
from tollhouse.manifest.money import pounds
from tollhouse.wire.printable import printable

group = click.Group()


@group.group("api-key")
def api_key() -> None:
    """Make, list and revoke keys that spend an account's credit, up to a cap."""


@api_key.command()
@click.argument("account")
@click.option("--cap", type=int, required=True, metavar="CREDITS", help="The most it can spend.")
@click.option("--app", "apps", multiple=True, metavar="NAME", help="Only this app. Repeatable.")
@click.option("--days", default=DEFAULT_DAYS, show_default=True, help="How long it lasts.")
@click.option("--name", help="What it is for, shown in the list.")
@json_option
def create(account: str, apps: tuple[str, ...], as_json: bool, **terms: Any) -> None:
    """Make a key and print it. It is never shown again."""
    with open_ledger() as ledger:
        unknown = set(apps) - {each.app for each in ledger.apps()}
        key, secret = ledger.create_api_key(account, apps=apps or None, **terms)
    for app in sorted(unknown):
        click.echo(printable(f"No app named {app!r} is registered yet."), err=True)
    if as_json:
        print_json({"id": key.id, "key": secret})
        return
    click.echo(secret)
    click.echo(
        f"This is {key.id}, and it is shown only once. From the next pull until "
        f"{date_text(key.expires)}, it can spend {key.cap:,} credits ({pounds(key.cap)}).",
        err=True,
    )


@api_key.command("list")
@click.argument("account", required=False)
@format_options
def list_keys(account: str | None, style: str) -> None:
    """List an account's keys, newest first. With no account, list every live key."""
    with open_ledger() as ledger:
        keys = ledger.live_api_keys() if account is None else ledger.api_keys(account)
        print_records(style, columns_of(ApiKey), keys)


@api_key.command()
@click.argument("key_id", metavar="ID")
@json_option
def revoke(key_id: str, as_json: bool) -> None:
    """Stop a key, at each manager from its next pull."""
    with open_ledger() as ledger:
        key = ledger.revoke_api_key(key_id, account=None)
    if as_json:
        print_json({name: getattr(key, name) for name in columns_of(ApiKey)})
    else:
        click.echo(printable(f"{key.id} of {key.account} is {key.state}."))
