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
from tollhouse.client.credentials import Token
from tollhouse.client.messages import Origin, split_url
from tollhouse.client.options import Settings
from tollhouse.client.sign_in.grants import SignInFailed
from tollhouse.client.sign_in.sources import ClientCredentials, Login
from tollhouse.client.sign_in.store import Store
from tollhouse.client.trust import TokenFile
from tollhouse.commands.display import printable

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
NEW_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)

Command = Callable[..., Any]

_SOURCES: dict[str, Callable[[Any], Token]] = {
    "token_file": TokenFile,
    "login": Login,
    "client_credentials": ClientCredentials,
}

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
        return Client(f"https://{split_url(url)[0]}", **self.settings_for(url, **more))

    def async_client(self, url: str, **more: Unpack[Settings]) -> AsyncClient:
        return AsyncClient(f"https://{split_url(url)[0]}", **self.settings_for(url, **more))

    def settings_for(self, url: str, **more: Unpack[Settings]) -> Settings:
        """With no `token` among them, it is that of the login, if any, which is for this URL."""
        settings = self.settings | more
        if "token" not in settings:
            settings["token"] = _login_for(split_url(url)[0])
        return settings


def _login_for(origin: Origin) -> Login | None:
    """A server is never asked whose tokens it wants: any could name an issuer, to steal one."""
    logins = Store().read()
    issuers = [issuer for issuer, login in logins.items() if login.is_for(origin)]
    if len(issuers) > 1:
        raise SignInFailed(f"several logins are for {origin}: choose one with --login ISSUER")
    if issuers:
        return Login(issuers[0], origin)
    if logins:
        _note(f"No login is for {origin}. If you trust it with one, add --login ISSUER.")
    return None


@functools.cache  # the puller makes a new client after each failure
def _note(text: str) -> None:
    click.echo(text, err=True)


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
    @click.option("--login", metavar="ISSUER", help="Send the token of this `tollhouse login`.")
    @click.option(
        "--client-credentials",
        type=FILE,
        help="A service's issuer, client_id and client_secret (TOML), with which to get tokens.",
    )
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
    def run(*arguments: Any, **options: Any) -> Any:
        settings = Settings(
            policy=options.pop("policy"),
            ca=options.pop("ca"),
            allow_simulated=options.pop("allow_simulated"),
            collateral=options.pop("collateral"),
            connect_to=options.pop("connect_to"),
        )
        given = [
            (source, value) for name, source in _SOURCES.items() if (value := options.pop(name))
        ]
        if len(given) > 1:
            raise click.UsageError(
                "give only one of --token-file, --login and --client-credentials"
            )
        for source, value in given:
            settings["token"] = source(value)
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
