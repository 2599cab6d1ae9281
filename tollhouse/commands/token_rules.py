"""The options of a server that checks tokens. They mirror the manager's [auth]."""

import functools
from collections.abc import Callable
from typing import Any

import click
import msgspec

from tollhouse.tokens.rules import PLATFORM_AUDIENCE, Rules
from tollhouse.tokens.urls import url_problem


def token_rules(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the options, and passes them to the command as one argument, `rules`."""

    @click.option(
        "--issuer", required=True, metavar="URL", callback=_issuer, help="Whose tokens count."
    )
    @click.option(
        "--audience", default=PLATFORM_AUDIENCE, show_default=True, help="The `aud` of tokens."
    )
    @click.option("--other-audience", "other_audiences", multiple=True, help="A further `aud`.")
    @click.option(
        "--client-id-audience",
        "client_ids",
        multiple=True,
        metavar="ID",
        help="Accept this client's tokens although they have no `aud`.",
    )
    @click.option(
        "--roles-claim",
        multiple=True,
        metavar="NAME_OR_POINTER",
        help="Where tokens hold roles, besides `roles` and `realm_access.roles`.",
    )
    @click.option(
        "--role-alias",
        "role_aliases",
        multiple=True,
        metavar="THEIRS=OURS",
        callback=_aliases,
        help="The issuer's name for one of our roles.",
    )
    @click.option("--pay-scope", metavar="SCOPE", help="The scope that spending needs.")
    @functools.wraps(command)
    def run(*arguments: Any, **options: Any) -> Any:
        stated = {name: options.pop(name) for name in Rules.__struct_fields__}
        try:
            rules = msgspec.convert(stated, Rules)
        except msgspec.ValidationError as error:
            raise click.UsageError(str(error).replace("`$.", "`")) from None
        return command(*arguments, rules=rules, **options)

    return run


def _issuer(_context: click.Context, _option: object, url: str) -> str:
    if problem := url_problem(url):
        raise click.BadParameter(f"it {problem}")
    return url


def _aliases(_context: click.Context, _option: object, pairs: tuple[str, ...]) -> dict[str, str]:
    aliases = {theirs: ours for theirs, _, ours in (pair.rpartition("=") for pair in pairs)}
    if "" in aliases:
        raise click.BadParameter('it must look like "shop=privasys-platform:billing"')
    return aliases
