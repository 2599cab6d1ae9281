"""The options that every command shares if it verifies a manager."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import click

from tollhouse.attestation.errors import TollhouseError
from tollhouse.client.asynchronous import AsyncClient
from tollhouse.client.blocking import Client
from tollhouse.client.messages import split_url
from tollhouse.client.options import Settings
from tollhouse.client.trust import TokenFile
from tollhouse.commands.display import printable

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
NEW_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)

Command = Callable[..., Any]

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
max_price_option = click.option(
    "--max-price",
    type=click.IntRange(0),
    metavar="CREDITS",
    help="The most to pay for one call. Default: the budget.",
)
policy_option = click.option(
    "--policy", type=FILE, help="What to accept: pinned measurements, or a publisher's key."
)
simulated_option = click.option(
    "--allow-simulated", is_flag=True, help="Accept simulated evidence, which proves nothing."
)


@dataclass(frozen=True, slots=True)
class Connection:
    """Makes clients for a URL's origin. Further settings override those of the command line."""

    settings: Settings

    def client(self, url: str, **more: Unpack[Settings]) -> Client:
        return Client(f"https://{split_url(url)[0]}", **(self.settings | more))

    def async_client(self, url: str, **more: Unpack[Settings]) -> AsyncClient:
        return AsyncClient(f"https://{split_url(url)[0]}", **(self.settings | more))


def clean_exit(command: Command) -> Command:
    """Ends the command with the error's message, and no traceback."""

    @functools.wraps(command)
    def run(*arguments: Any, **options: Any) -> Any:
        try:
            return command(*arguments, **options)
        except TollhouseError as error:
            raise click.ClickException(printable(str(error))) from error

    return run


def connection_options(command: Command) -> Command:
    """Adds the options, and passes them to the command as one argument, `connection`."""

    @policy_option
    @click.option("--ca", type=FILE, help="The CA that issues the manager's certificates (PEM).")
    @click.option("--token-file", type=FILE, help="A bearer token, read again when it changes.")
    @simulated_option
    @click.option(
        "--collateral",
        multiple=True,
        metavar="FILE_OR_URL",
        help="Collateral files, or a service, in place of what the manager relays.",
    )
    @click.option(
        "--connect-to",
        metavar="HOST:PORT",
        callback=_address,
        help="Connect here, in place of the URL's own address.",
    )
    @clean_exit
    @functools.wraps(command)
    def run(*arguments: Any, token_file: Path | None, **options: Any) -> Any:
        settings = Settings(
            token=TokenFile(token_file) if token_file else None,
            policy=options.pop("policy"),
            ca=options.pop("ca"),
            allow_simulated=options.pop("allow_simulated"),
            collateral=options.pop("collateral"),
            connect_to=options.pop("connect_to"),
        )
        return command(*arguments, connection=Connection(settings), **options)

    return run


def _address(_context: click.Context, _option: object, text: str | None) -> tuple[str, int] | None:
    if text is None:
        return None
    try:
        origin, _ = split_url(f"https://{text}")
    except TollhouseError:
        raise click.BadParameter('it must look like "127.0.0.1:8443"') from None
    return origin.host, origin.port
