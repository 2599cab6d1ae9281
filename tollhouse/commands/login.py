"""tollhouse login"""

import asyncio

import click

from tollhouse.attestation.errors import TollhouseError
from tollhouse.client.messages import split_url
from tollhouse.client.sign_in.grants import Grant, Registration
from tollhouse.client.sign_in.oauth import DeviceCode, reach
from tollhouse.client.sign_in.store import Store, Stored
from tollhouse.commands.display import printable
from tollhouse.commands.options import clean_exit
from tollhouse.tokens.signatures import unverified_claims

_ALWAYS_ASKED = ("openid", "offline_access")


def _hosts(_context: click.Context, _option: object, urls: tuple[str, ...]) -> tuple[str, ...]:
    hosts = []
    for url in urls:
        wildcard = "*." if url.startswith("https://*.") else ""
        try:
            origin, _ = split_url(url.replace("https://*.", "https://", 1))
        except TollhouseError as error:
            raise click.BadParameter(str(error)) from None
        if wildcard and "." not in origin.host and origin.host != "localhost":
            raise click.BadParameter(f"{url} would cover a whole top-level domain")
        hosts.append(f"{wildcard}{origin}")
    return tuple(hosts)


@click.command()
@click.argument("issuer", required=False)
@click.option(
    "--for",
    "hosts",
    multiple=True,
    metavar="URL",
    callback=_hosts,
    help="Commands send the token here unasked. Repeat it, or write https://*.apps.example.",
)
@click.option("--client-id", default="tollhouse", show_default=True, help="As the issuer knows it.")
@click.option("--scope", "scopes", multiple=True, help="A further scope, such as one for paying.")
@click.option("--resource", metavar="URI", help="What the token is for, as in RFC 8707.")
@click.option("--audience", help="The same, for Auth0.")
@clean_exit
def command(
    issuer: str | None,
    hosts: tuple[str, ...],
    client_id: str,
    scopes: tuple[str, ...],
    resource: str | None,
    audience: str | None,
) -> None:
    """Log in at ISSUER, with a browser on any device. With no ISSUER, list your logins.

    The token is kept fresh. Whoever gets it can spend as you, so it goes only to the servers
    named with --for, and where a command is given --login ISSUER.
    """
    store = Store()
    known = store.read()  # so that a bad file is found before the user has approved anything
    if issuer is None:
        if hosts:
            raise click.UsageError("name the ISSUER to log in at")
        click.echo("\n".join(map(_describe, known.values())) or "You are not logged in.")
        return
    scope = " ".join(dict.fromkeys((*_ALWAYS_ASKED, *" ".join(scopes).split())))
    if not client_id:
        raise click.BadParameter("it cannot be empty", param_hint="--client-id")
    registration = Registration(
        issuer, client_id, scope=scope, resource=resource or None, audience=audience or None
    )
    login = Stored(registration, hosts, asyncio.run(_approved(registration)))
    with store.changing() as logins:
        logins[issuer] = login
    click.echo(_describe(login))
    if not login.grant.refresh_token:
        click.echo("The issuer gave no refresh token, so this login will soon expire.", err=True)
    if not _subject(login):
        click.echo("A manager will refuse this token: try --resource or --audience.", err=True)


async def _approved(registration: Registration) -> Grant:
    async with reach(registration) as issuer:
        return await issuer.by_device(_show)


def _show(code: DeviceCode) -> None:
    page = code.verification_uri_complete or code.verification_uri
    click.echo(printable(f"Open {page} and confirm the code {code.user_code}"), err=True)


def _subject(login: Stored) -> object:
    return unverified_claims(login.grant.access_token.encode()).get("sub")


def _describe(login: Stored) -> str:
    issuer = login.registration.issuer
    hosts = ", ".join(f"https://{host}" for host in login.hosts)
    use = f"for {hosts}" if hosts else f"for commands that are given --login {issuer}"
    return printable(f"Logged in at {issuer} as {_subject(login) or 'an unknown subject'}, {use}")
