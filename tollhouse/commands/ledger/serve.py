"""The ledger's command that serves the accounts API and the account page."""

import socket
import ssl
from pathlib import Path

import click

from tollhouse.background import in_background
from tollhouse.commands.display import printable
from tollhouse.commands.ledger.opening import open_ledger
from tollhouse.commands.ledger.pulling import (
    Pulling,
    diagnostics,
    pulling_options,
    until_interrupted,
)
from tollhouse.commands.listening import open_listener
from tollhouse.commands.options import FILE
from tollhouse.commands.token_rules import token_rules
from tollhouse.ledger.server.running import Settings, serving
from tollhouse.ledger.server.sign_in import PageClient
from tollhouse.tokens.rules import Rules

group = click.Group()

_NEEDS_TLS = "unless you give --tls-cert, or --behind-proxy if a proxy ends TLS"


def _tls(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    if certificate is None:
        if key:
            raise click.UsageError("--tls-key needs --tls-cert")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password="")  # never a prompt
    except OSError as error:
        wanted = "a PEM certificate chain and its unencrypted key"
        raise click.ClickException(f"--tls-cert and --tls-key must be {wanted}: {error}") from None
    return context


def _page(client_id: str | None, pairs: tuple[str, ...], rules: Rules) -> PageClient | None:
    stated = {name: value for name, _, value in (pair.partition("=") for pair in pairs)}
    if "" in (*stated, *stated.values()):
        raise click.BadParameter('it must look like "audience=ledger"', param_hint="--page-param")
    if client_id is None:
        if stated:
            raise click.UsageError("--page-param needs --page-client-id")
        return None
    return PageClient(client_id, {"scope": f"openid {rules.pay_scope or ''}".strip()} | stated)


def _url(listener: socket.socket, tls: bool) -> str:
    host, port = listener.getsockname()[:2]
    return f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


@group.command()
@click.argument("urls", metavar="[MANAGER_URL]...", nargs=-1)
@click.option("--listen", default="127.0.0.1:8500", show_default=True, metavar="HOST:PORT")
@click.option("--tls-cert", type=FILE, help="This server's certificate chain (PEM).")
@click.option("--tls-key", type=FILE, help="Its key, unless that is in the same file.")
@click.option("--behind-proxy", is_flag=True, help="A proxy ends TLS, so listen without it.")
@click.option("--page-client-id", metavar="ID", help="The account page's client at the issuer.")
@click.option(
    "--page-param",
    multiple=True,
    metavar="NAME=VALUE",
    help="For the page's sign-in request, such as scope, audience or resource.",
)
@token_rules
@pulling_options
def serve(
    urls: tuple[str, ...],
    listen: str,
    tls_cert: Path | None,
    tls_key: Path | None,
    behind_proxy: bool,
    page_client_id: str | None,
    page_param: tuple[str, ...],
    rules: Rules,
    pulling: Pulling,
) -> None:
    """Serve the accounts API and the account page. Given managers, settle their fees too."""
    if pulling.metrics is not None and not urls:
        raise click.UsageError("--metrics are the puller's, so name a manager")
    settings = Settings(rules, _page(page_client_id, page_param, rules), _tls(tls_cert, tls_key))
    why_only_loopback = None if settings.tls or behind_proxy else _NEEDS_TLS
    with (
        open_listener(listen, why_only_loopback=why_only_loopback) as listener,
        open_ledger() as ledger,
        diagnostics(),
    ):
        puller = pulling.puller(ledger, urls)
        if ledger.account_of(rules.issuer, "SUBJECT") != "SUBJECT":
            naming = f"{rules.issuer} is not the ledger's first issuer, so its accounts are named"
            click.echo(printable(f"{naming} {rules.issuer}#SUBJECT."), err=True)
        with in_background(serving(ledger, listener, settings)) as stopped, until_interrupted():
            click.echo(f"Serving accounts at {_url(listener, settings.tls is not None)}")
            if urls:
                puller.run(stopped, pulling.interval)
            stopped.wait()
